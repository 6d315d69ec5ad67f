package admin

// MetadataStatus is the status of the metadata agent.
type MetadataStatus struct {
	Status
	// Socket is where the proxies reach the agent, and Nova where it passes their requests on.
	Socket string `json:"socket"`
	Nova   string `json:"nova"`
	// Requests counts them since the agent started.
	Requests map[RequestOutcome]uint64 `json:"requests"`
}

// RequestOutcome says what became of a request for metadata.
type RequestOutcome string

// The outcomes.
const (
	// RequestAnswered got Nova's answer. That may be that there is no such item.
	RequestAnswered RequestOutcome = "answered"
	// RequestMalformed does not say who asks, or is over a limit.
	RequestMalformed RequestOutcome = "malformed"
	// RequestThrottled came from a guest with too many others under way.
	RequestThrottled RequestOutcome = "throttled"
	// RequestUnknown came from an address that is not exactly one instance's.
	RequestUnknown RequestOutcome = "unknown_guest"
	// RequestServerFailed could not be looked up in neutron-server.
	RequestServerFailed RequestOutcome = "server_failed"
	// RequestNovaFailed did not reach Nova, or Nova failed or refused the signature.
	RequestNovaFailed RequestOutcome = "nova_failed"
)

// RequestOutcomes has them all.
var RequestOutcomes = []RequestOutcome{RequestAnswered, RequestMalformed, RequestThrottled, RequestUnknown, RequestServerFailed, RequestNovaFailed}
