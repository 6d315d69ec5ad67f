package netdev

import (
	"fmt"

	"github.com/safchain/ethtool"
)

// Features says which of a device's offload features are on, under the names that the kernel gives them.
func Features(device string) (map[string]bool, error) {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return nil, err
	}
	defer tool.Close()
	features, err := tool.Features(device)
	if err != nil {
		return nil, fmt.Errorf("read the offload features of %s: %w", device, err)
	}
	return features, nil
}

// SetFeatures asks for offload features to be on or off. The kernel leaves those that the device cannot change.
func SetFeatures(device string, on bool, features ...string) error {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return err
	}
	defer tool.Close()
	change := map[string]bool{}
	for _, feature := range features {
		change[feature] = on
	}
	if err := tool.Change(device, change); err != nil {
		return fmt.Errorf("change the offload features of %s: %w", device, err)
	}
	return nil
}
