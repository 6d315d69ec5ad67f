package diagnose

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"text/tabwriter"
	"time"

	"shunt/agent/model"
)

// BundleSources says where the parts of a bundle are.
type BundleSources struct {
	Version string
	// Configuration holds no secrets. ConfigurationErr says what was wrong with the files, if anything.
	Configuration    string
	ConfigurationErr error
	// Topology is the path of a topology file, or empty.
	Topology        string
	RunDir, PinPath string
	OVS             model.OVSSettings
}

// Manifest lists the parts of a bundle. Its JSON names are a public interface.
type Manifest struct {
	Parts []BundlePart `json:"parts"`
}

// BundlePart is a file or folder of a bundle.
type BundlePart struct {
	Name  string `json:"name"`
	Bytes int    `json:"bytes"`
	// Error says why the part is missing or incomplete.
	Error string `json:"error,omitempty"`
}

const (
	bundleFolder = "shunt-bundle"
	// partTimeout keeps one daemon that hangs from holding up the rest.
	partTimeout = 30 * time.Second
)

type bundle struct {
	BundleSources
	archive  *tar.Writer
	manifest Manifest
	// err is the first failure to write the archive.
	err error
}

// WriteBundle writes what there is to know about the node as a gzipped tar archive. A part that cannot be collected is
// listed in the manifest; only a failure to write is an error.
func WriteBundle(ctx context.Context, out io.Writer, sources BundleSources) (Manifest, error) {
	compressed := gzip.NewWriter(out)
	b := &bundle{BundleSources: sources, archive: tar.NewWriter(compressed)}
	b.collectSetup()
	b.collectAgents(ctx)
	b.collectOVS(ctx)
	b.collectMaps(ctx)
	b.collectNamespaces(ctx)
	b.addJSON("manifest.json", b.manifest, nil)
	return b.manifest, errors.Join(ctx.Err(), b.err, b.archive.Close(), compressed.Close())
}

// add keeps whatever was collected before an error.
func (b *bundle) add(name string, content []byte, err error) {
	part := BundlePart{Name: name, Bytes: len(content)}
	if err != nil {
		part.Error = strings.Join(strings.Fields(err.Error()), " ")
	}
	b.manifest.Parts = append(b.manifest.Parts, part)
	if b.err != nil || err != nil && len(content) == 0 {
		return
	}
	header := &tar.Header{Name: path.Join(bundleFolder, name), Mode: 0o600, Size: int64(len(content)), ModTime: time.Now().Truncate(time.Second)}
	if b.err = b.archive.WriteHeader(header); b.err == nil {
		_, b.err = b.archive.Write(content)
	}
}

func (b *bundle) addJSON(name string, value any, err error) {
	var content []byte
	if err == nil {
		content, err = json.MarshalIndent(value, "", "  ")
	}
	b.add(name, content, err)
}

func (b *bundle) collect(ctx context.Context, name string, read func(context.Context) (string, error)) {
	ctx, cancel := context.WithTimeout(ctx, partTimeout)
	defer cancel()
	text, err := read(ctx)
	b.add(name, []byte(text), err)
}

// Print writes the manifest as a table.
func (m Manifest) Print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "PART\tBYTES\tRESULT")
	for _, part := range m.Parts {
		result := "ok"
		if part.Error != "" {
			result = "not collected: " + part.Error
			if part.Bytes > 0 {
				result = "incomplete: " + part.Error
			}
		}
		fmt.Fprintf(w, "%s\t%d\t%s\n", part.Name, part.Bytes, result)
	}
	return w.Flush()
}
