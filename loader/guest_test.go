//go:build e2e && guest

package loader

import "testing"

// Each load of the programs takes seconds under emulation. These tests cover what differs from kernel to kernel.
func TestKernelPrograms(t *testing.T) {
	t.Run("AttachmentsOutliveAndFollowTheAgent", TestAttachmentsOutliveAndFollowTheAgent)
	t.Run("ADeviceWithAForeignFilterIsRefused", TestADeviceWithAForeignFilterIsRefused)
	t.Run("ExplainAgreesWithPacketsAndChangesNothing", TestExplainAgreesWithPacketsAndChangesNothing)
	t.Run("EncapsulationOfEitherVersionInEither", TestEncapsulationOfEitherVersionInEither)
	t.Run("TheVerifierAcceptsEveryProgram", TestTheVerifierAcceptsEveryProgram)
	t.Run("TCPStates", TestTCPStates)
	t.Run("TCPIsHandedOverAndKeptTrue", TestTCPIsHandedOverAndKeptTrue)
	t.Run("AnyPacketOfAnOpenedConnectionMayTakeTheRouter", TestAnyPacketOfAnOpenedConnectionMayTakeTheRouter)
	t.Run("FloatingIPs", TestFloatingIPs)
	t.Run("Encapsulation", TestEncapsulation)
	t.Run("ATunnelsChecksum", TestATunnelsChecksum)
	t.Run("GenevesOptionsTakeOVS", TestGenevesOptionsTakeOVS)
	t.Run("FastAndSlowPacketsShareABudget", TestFastAndSlowPacketsShareABudget)
	t.Run("APolicerMovesWithTheHooks", testAPolicerMovesWithTheHooks)
	t.Run("WhatAPortReceivesSharesABudget", TestWhatAPortReceivesSharesABudget)
	t.Run("AnAddressHasOneBudgetForBothPaths", TestAnAddressHasOneBudgetForBothPaths)
	t.Run("TagsBesideAFrame", TestTagsBesideAFrame)
	t.Run("QueuesOfATapShareDecapsulatedFlows", TestQueuesOfATapShareDecapsulatedFlows)
	t.Run("ChecksumVerdictOfTheNICOutlastsDecapsulation", TestChecksumVerdictOfTheNICOutlastsDecapsulation)
	t.Run("QueuesOfANICShareEncapsulatedFlows", TestQueuesOfANICShareEncapsulatedFlows)
}
