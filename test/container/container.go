//go:build e2e

// Package container runs the agents on a lab's host under the conditions of the recipes in packaging: each with its
// own process ids and root folder, in which it finds only the image and the mounts that it was given.
package container

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
)

const image = lab.StateDir + "/image"

// buildScript does the Dockerfile's COPY and RUN, and makes /run/netns a shared mount, as it is under systemd.
const buildScript = `
[ ! -e ` + image + ` ] || exit 0
install -D -t ` + image + `/bin "$@"
` + image + `/bin/link
mkdir -p /run/netns
mountpoint -q /run/netns || mount -n --bind /run/netns /run/netns
mount -n --make-shared /run/netns
`

// runScript is the container's first process. The machine's /usr and /etc stand for the stock image, and lab.StateDir
// for the volumes with configuration and state.
const runScript = `
read -r pid _ </proc/self/stat
echo "$pid" >"$ROOT.pid"
mkdir -p "$ROOT"
mount -n -t tmpfs -o mode=755 tmpfs "$ROOT"
cd "$ROOT"
bind() { mkdir -p "$2" ".$3" && mount -n "$1" "$2" ".$3"; }
mkdir proc sys run var
ln -s /run var/run
for link in /bin /sbin /lib*; do cp -P "$link" .; done
mount -n -t proc proc proc
mount -n -t sysfs sysfs sys
for folder in /usr /etc /dev ` + lab.StateDir + `; do bind --bind $folder $folder; done
bind --bind ` + image + ` /opt/shunt
for folder in $MOUNTS; do bind "$([ "$folder" = /run/netns ] && echo --rbind || echo --bind)" "$folder" "$folder"; done
[ "$READ_ONLY" = false ] || mount -n -o remount,bind,ro "$ROOT"
exec chroot . sh -c '"$@" & wait $!' init "$@"
`

// Container is a running agent. Kill ends all of its processes, as a container engine does.
type Container struct {
	*lab.Process
	host *lab.Host
	root string
}

// Start runs the spec's program with args, and the recipe's configuration after them.
func Start(t testing.TB, host *lab.Host, spec Spec, args ...string) *Container {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	build := []string{"sh", "-ec", buildScript, "build", labtest.Binary(t)}
	for file := range strings.FieldsSeq(instruction(t, "COPY")) {
		if name, ok := strings.CutPrefix(file, "packaging/"); ok {
			path, err := filepath.Abs(filepath.Join(packaging, name))
			check(err)
			build = append(build, path)
		}
	}
	_, err := host.Run(t.Context(), build...)
	check(err)

	c := &Container{host: host, root: lab.StateDir + "/" + spec.Program}
	check(host.WriteFile(c.root+".recipe", spec.Config))
	c.Process, err = host.Start(spec.Program, slices.Concat([]string{
		strings.Replace(instruction(t, "ENV"), "$PATH", "/usr/sbin:/usr/bin", 1),
		"ROOT=" + c.root, "MOUNTS=" + strings.Join(spec.Mounts, " "), fmt.Sprint("READ_ONLY=", spec.ReadOnly),
		"unshare", "--pid", "--kill-child", "--mount", "--propagation=unchanged", "sh", "-ec", runScript, "run",
	}, as(spec.User), []string{spec.Program}, args, []string{"--config-file", c.root + ".recipe"})...)
	check(err)
	return c
}

func as(user string) []string {
	return []string{"setpriv", "--reuid", user, "--regid", user, "--init-groups"}
}

// Exec runs a command in the container, as a probe is run.
func (c *Container) Exec(ctx context.Context, user string, argv ...string) (string, error) {
	pid, err := os.ReadFile(c.host.Path(c.root + ".pid"))
	if err != nil {
		return "", err
	}
	enter := []string{"nsenter", "--target", strings.TrimSpace(string(pid)), "--pid", "--mount", "--root", "--wd"}
	return c.host.Run(ctx, slices.Concat(enter, as(user), argv)...)
}
