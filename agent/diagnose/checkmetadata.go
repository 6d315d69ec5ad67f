package diagnose

import (
	"context"
	"fmt"
	"path/filepath"

	"shunt/agent/metadata"
)

// metadataNode checks the node for the metadata agent.
func (c *checker) metadataNode(ctx context.Context) {
	const subject = "nova"
	c.writable("[shunt] run_dir", c.RunDir)
	c.writable("[DEFAULT] metadata_proxy_socket", filepath.Dir(c.Metadata.Socket))
	if len(c.Metadata.Nova.Secret) == 0 {
		c.warn(subject, "metadata_proxy_shared_secret is empty, so whoever reaches Nova's metadata service can ask as any instance",
			"set it here, and in the section [neutron] of nova.conf")
	}
	nova, err := metadata.NewNova(c.Metadata.Nova)
	if err != nil {
		c.fail(subject, err.Error(), "correct the option, or let the agent's user read the file")
		return
	}
	if err := nova.Reach(ctx); err != nil {
		c.fail(subject, fmt.Sprintf("%s does not answer: %v", nova, err),
			"start Nova's metadata service, and check nova_metadata_host, nova_metadata_port, nova_metadata_protocol and auth_ca_cert")
		return
	}
	c.pass(subject, nova.String()+" answers; only a guest's request shows whether the shared secret is right")
}
