package admin

import "shunt/agent/model"

// TopicDrops is the L2 agent's. Its PortDrops have just been read, whereas those of a status may be seconds old.
const TopicDrops Topic = "drops"

// PortDrops has each port's drops so far.
type PortDrops map[model.PortID]model.Drops
