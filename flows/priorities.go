package flows

// priority orders the flows of one table: of those that match a packet, the highest decides. Each block below lists
// one stage's priorities from the top. A flow that leads a MAC to a port has one less if the port only borrows the MAC.
type priority uint16

const (
	// priorityDefault is for the packets that nothing else in a table matches.
	priorityDefault priority = 0
	// priorityOnward is that of a default which passes packets on. A stock agent that starts puts drops at priority 0
	// into the firewall's tables, long before it has written its ports' flows.
	priorityOnward priority = 1
	// priorityEntry is for the tables that hold only a default and entries which do not overlap.
	priorityEntry priority = 1
)

// Admission to the integration bridge: tableInput, and the tables that guard against spoofing without a firewall.
const (
	priorityDeadVLAN       priority = 65535
	priorityMarkDSCP       priority = 65535
	priorityTakeHint       priority = 65534
	priorityMetadata       priority = 201
	prioritySetQueue       priority = 200
	priorityCheckNeighbour priority = 10
	priorityAdmitPort      priority = 9
	priorityAdmitNetwork   priority = 3
	priorityAdmitForeign   priority = 1

	priorityOwnAddress priority = 2
)

// Metering: tablePacketRate and tableSecondMeter.
const priorityMeter priority = 100

// priorityPunt is for a port's flows in the tables of a Punt.
const priorityPunt priority = 100

// priorityShield is for tableClassify and tableEgressPassed, just above the stock agent's flows for firewall groups.
const priorityShield priority = 106

// Classification: tableClassify.
const (
	priorityToLocalIP     priority = 120
	priorityLocalIPOwner  priority = 119
	priorityFromLocalIP   priority = 115
	priorityMetadataHop   priority = 113
	priorityToAgent       priority = 112
	priorityStrayMetadata priority = 111
	priorityFromPort      priority = 100
	priorityToPort        priority = 90
	priorityRoutedHinted  priority = 22
	priorityRoutedToPort  priority = 21
	priorityRoutedAstray  priority = 19
	priorityHintedArrival priority = 11
	priorityFromPatch     priority = 10
	priorityUnclassified  priority = 3
)

// A filtered port's source checks: tableEgress.
const (
	priorityLinkControlOut priority = 95
	priorityDHCPRequest    priority = 80
	priorityImpostor       priority = 70
	priorityHintedOut      priority = 66
	priorityOwnSource      priority = 65
)

// What reaches a filtered port before its rules: tableIngress.
const (
	priorityLinkControlIn priority = 100
	priorityDHCPReply     priority = 95
	priorityTracked       priority = 90
	priorityHintedIn      priority = 81
	priorityTrack         priority = 80
)

// The rules: tableEgressRules and tableIngressRules. A flow cannot hold both a conjunction and other actions, so they
// are kept apart.
const (
	priorityUntrack     priority = 90
	priorityReassembly  priority = 80
	priorityToGroup     priority = 78
	priorityRule        priority = 75
	priorityConjunction priority = 70
	priorityRelated     priority = 60
	priorityInvalid     priority = 50
)

// What the rules have allowed: tableEgressPassed and tableDeliver.
const (
	priorityHandOver       priority = 100
	priorityRestoreLocalIP priority = 95
	priorityCommitOpener   priority = 91
	priorityCommit         priority = 90
	priorityPassToRouter   priority = 85
	priorityHintedOnward   priority = 81
	priorityUnfiltered     priority = 80
)

// Forwarding: tableForward, tableLocate and tableOutput.
const (
	priorityForwardToRouter priority = 20
	priorityUnicast         priority = 10

	// What traffic shows beats what the source says, because MACs move between routers and VRRP peers before any server
	// hears of it.
	priorityLearned priority = 10
	priorityLocal   priority = 2
	priorityRemote  priority = 1

	priorityLocatedHinted    priority = 11
	priorityLocated          priority = 10
	priorityHereOrThere      priority = 5
	priorityUnknownOfRouter  priority = 3
	priorityUnknownFromPatch priority = 2
	priorityUnknownDirect    priority = 1
)

// Distributed routing.
const (
	// tableSortDVR, and on the other bridges tableTunnelDVR and tablePhysicalDVR.
	priorityToDVRMAC   priority = 3
	priorityFromDVRMAC priority = 2
	priorityNotRouted  priority = 1

	// tableRestore. A gateway's flow has one more.
	priorityRestoreBySubnet priority = 22
	priorityRestore         priority = 20

	// tableToRouter.
	priorityARPToRouter priority = 6
	priorityAnyToRouter priority = 5

	// tableLeaveDVR.
	priorityKeepDiscovery priority = 3
	priorityKeepToRouter  priority = 2
	prioritySwapMAC       priority = 1
)

// A physical bridge's way out: tableInput, or tableFromPatch with distributed routing.
const (
	priorityRetag     priority = 4
	priorityLocalVLAN priority = 2
)

// priorityAnnouncement is for what tableLearnRemote must learn from at once.
const priorityAnnouncement priority = 2

// priorityPopulated puts what l2population says into tableUnicast above what was learned.
const priorityPopulated priority = 2
