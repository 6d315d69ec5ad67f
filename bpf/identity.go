package bpf

import (
	"crypto/sha256"
	"sync"
)

// Digest identifies this build of the programs. Pinned maps are shared only between equal builds, so a layout or a
// meaning can change freely from one release to the next.
func Digest() ShuntBuild { return digest() }

var digest = sync.OnceValue(func() ShuntBuild { return ShuntBuild{Digest: sha256.Sum256(_ShuntBytes)} })
