//! Keeps out of history what it already has, and what cannot be on its chain.

use std::ops::RangeInclusive;
use std::sync::Arc;

use slotflow_chain::{Block, BlockHash, BlockHeader, Coverage, Filter, Slot, SourceId};

use super::Fault;
use super::forks::Forks;

pub(super) struct History {
    coverage: Coverage,
    /// For each source, the last block that was refused.
    refused: Vec<Option<BlockHash>>,
}

impl History {
    pub(super) fn new(coverage: Coverage, sources: usize) -> Self {
        Self { coverage, refused: vec![None; sources] }
    }

    pub(super) fn add(&mut self, block: &Block) {
        self.coverage.add(&block.omitted.filter, &block.header);
    }

    /// Whether a block that a source vouches for is from another chain. Only the edges of history
    /// can be compared, so what descends from a refused block is refused too.
    pub(super) fn refuses(
        &mut self,
        source: SourceId,
        header: &BlockHeader,
        forks: &Forks,
        faults: &mut Vec<(SourceId, Fault)>,
    ) -> bool {
        let refused = &mut self.refused[source];
        let is_known = refused
            .as_ref()
            .is_some_and(|hash| *hash == header.hash || *hash == header.parent_hash);
        if !(is_known || self.coverage.contradicts(header) || forks.skips_history(header)) {
            return false;
        }
        faults.extend((!is_known).then_some((source, Fault::OtherChain { slot: header.slot })));
        *refused = Some(header.hash.clone());
        true
    }

    /// Notes in a block the narrower filters under which history already has it.
    pub(super) fn note_stored(&self, mut block: Block) -> Arc<Block> {
        block.omitted.already_stored = self.coverage.filters_at(block.slot()).cloned().collect();
        Arc::new(block)
    }

    pub(super) fn forget(&mut self, filter: &Filter, slots: RangeInclusive<Slot>) {
        self.coverage.remove(Some(filter), slots);
    }
}
