package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/config"
	"shunt/agent/diagnose"
	"shunt/agent/process"
)

func bundleCommand() *cli.Command {
	return &cli.Command{
		Name:  "bundle",
		Usage: "collect this node's state into one archive, for a bug report",
		Description: `The archive has no passwords, but it has tenants' addresses. A part that cannot be collected is listed.

Example:
  shunt bundle --output node.tar.gz` + exampleFiles[admin.L2],
		Flags: append(configFlags(), runDirFlag(),
			&cli.StringFlag{Name: "topology", TakesFile: true, Usage: "include the topology in `FILE`"},
			&cli.StringFlag{Name: "output", Aliases: []string{"o"}, TakesFile: true,
				Usage: "write to `FILE`, which must not exist; by default shunt-bundle-TIME.tar.gz"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON"}),
		Action: runBundle,
	}
}

func runBundle(c *cli.Context) error {
	sources, err := bundleSources(c)
	if err != nil {
		return err
	}
	path := cmp.Or(c.String("output"), time.Now().UTC().Format("shunt-bundle-20060102T150405Z.tar.gz"))
	// A file that exists may be open to others, or be a link that someone has laid.
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("create the archive: %w", err)
	}
	manifest, err := diagnose.WriteBundle(c.Context, file, sources)
	if err := errors.Join(err, file.Close()); err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", path, err), os.Remove(path))
	}
	if c.Bool("json") {
		return printJSON(c.App.Writer, struct {
			Path string `json:"path"`
			diagnose.Manifest
		}{path, manifest})
	}
	if err := manifest.Print(c.App.Writer); err != nil {
		return err
	}
	_, err = fmt.Fprintf(c.App.Writer, "\nwrote %s\n", path)
	return err
}

// bundleSources falls back on the defaults where the configuration is broken, since that is when a bundle is wanted.
func bundleSources(c *cli.Context) (diagnose.BundleSources, error) {
	sources := diagnose.BundleSources{Version: version(), Topology: c.String("topology")}
	files := configSources(c)
	if sources.Topology == "" {
		files = config.WithDefaults(files, process.StockProgram[admin.L2])
	}
	conf, err := loadSources(c, files)
	if err == nil {
		sources.Configuration = conf.Redacted()
		err = locateParts(conf, &sources)
	}
	if sources.ConfigurationErr = err; err == nil {
		return sources, nil
	}
	if conf, err = loadSources(c, nil); err == nil {
		err = locateParts(conf, &sources)
	}
	return sources, err
}

func locateParts(conf *config.Config, sources *diagnose.BundleSources) error {
	runDir, errRunDir := conf.RunDir()
	fastPath, errFastPath := conf.FastPath()
	ovs, errOVS := conf.OVS()
	sources.RunDir, sources.PinPath, sources.OVS = runDir, fastPath.PinPath, ovs
	return errors.Join(errRunDir, errFastPath, errOVS)
}
