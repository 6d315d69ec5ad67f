package loader

// SetMetersReceived says whether any port has a meter on what it receives. Without one, no packet looks for it.
func (s *Switch) SetMetersReceived(metered bool) error {
	if s.fastPath.node.MetersReceived == metered {
		return nil
	}
	s.fastPath.node.MetersReceived = metered
	return s.fastPath.writeNode()
}
