package admin

// Service is an extension by which the L2 agent serves its node's guests: dhcp, dns_forwarder or metadata_path.
type Service struct {
	Name string `json:"name"`
	// Ports is how many it serves.
	Ports int `json:"ports"`
	// Error says why it serves none of them now.
	Error string `json:"error,omitempty"`
	// Packets counts those that have reached the agent since it started, and LastFailure says why the latest one failed.
	// Requests for metadata never reach it.
	Packets     map[PacketOutcome]uint64 `json:"packets,omitempty"`
	LastFailure string                   `json:"last_failure,omitempty"`
}

// PacketOutcome is what became of a packet that reached the agent.
type PacketOutcome string

// The outcomes.
const (
	PacketAnswered PacketOutcome = "answered"
	// PacketIgnored is sound, but gets no answer.
	PacketIgnored   PacketOutcome = "ignored"
	PacketMalformed PacketOutcome = "malformed"
	// PacketThrottled came while too many others were waiting for their answers.
	PacketThrottled PacketOutcome = "throttled"
	PacketFailed    PacketOutcome = "failed"
)

// PacketOutcomes lists them all.
var PacketOutcomes = []PacketOutcome{PacketAnswered, PacketIgnored, PacketMalformed, PacketThrottled, PacketFailed}
