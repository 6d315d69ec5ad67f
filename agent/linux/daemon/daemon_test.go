package daemon

import (
	"os"
	"syscall"
	"testing"

	"shunt/agent/linux/files"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// TestASecretIsReadableOnlyByItsOwner needs root, to give a folder away.
func TestASecretIsReadableOnlyByItsOwner(t *testing.T) {
	const owner = 4242
	dir := t.TempDir()
	d := model.Daemon{
		Service: "sh", ConfigFile: dir + "/conf", PIDFile: dir + "/pid", Marker: dir, Config: "user a\npassword b\n", Secret: true, AnyOrder: true,
		Args: []string{"-c", `sh -c 'echo $$ >$0/pid; for i in $(seq 600); do sleep 0.1; done' "$0" &`, dir},
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	// The kill script records each signal that the daemon is sent.
	must(os.WriteFile(dir+"/sh-kill", []byte("#!/bin/sh\necho $1 >>"+dir+"/signals\n"), 0o755))
	must(os.Chown(dir, owner, -1))
	defer func() { must(Supervisor{}.Stop(t.Context(), d)) }()
	expect := func(config, signals string) {
		t.Helper()
		must(Supervisor{KillScripts: dir}.Apply(t.Context(), netns.Current, d))
		info, err := os.Stat(d.ConfigFile)
		must(err)
		if uid := info.Sys().(*syscall.Stat_t).Uid; info.Mode() != 0o400 || uid != owner || Exposed(d) {
			t.Errorf("the file has the mode %s and the owner %d", info.Mode(), uid)
		}
		text, _ := os.ReadFile(d.ConfigFile)
		if sent, _ := os.ReadFile(dir + "/signals"); string(text) != config || string(sent) != signals {
			t.Errorf("the file holds %q after the signals %q, want %q after %q", text, sent, config, signals)
		}
	}
	expect(d.Config, "")

	const inherited = "password b\nuser a\n"
	must(files.Replace(d.ConfigFile, inherited, 0o644))
	if !Exposed(d) {
		t.Error("a file that all can read is not called exposed")
	}
	expect(inherited, "")

	d.Config = "password c\n"
	expect(d.Config, "HUP\n")
}
