package model

// Sysctl is a kernel setting, named by its path below /proc/sys.
type Sysctl struct{ Path, Value string }
