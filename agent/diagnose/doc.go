// Package diagnose answers an operator's questions about a node, and changes nothing on it.
package diagnose
