//! The stores from the inside: written quickly, and read back as Geyser's own messages.

use std::path::Path;
use std::sync::Arc;

use prost::Message;
use slotflow_chain::{Block, Filter};
use slotflow_operators::decode::Decoders;
use slotflow_operators::rows::RowBuilder;
use slotflow_query::{Catalog, Engine};
use slotflow_sinks::journal::Journal;
use slotflow_sinks::parquet::ParquetStore;
use slotflow_sinks::{Batch, Committed, Store};
use slotflow_sources::files;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::subscribe_update::UpdateOneof;
use yellowstone_grpc_proto::prelude::{SubscribeUpdate, SubscribeUpdateTransactionInfo};

use super::{Folder, updates};

/// The blocks of a capture that has each in order, and no forks.
pub fn read_capture(path: &Path) -> Vec<SimulatedBlock> {
    let (mut blocks, mut transactions) = (Vec::new(), Vec::new());
    for bytes in files::updates(files::open(path).unwrap()) {
        match SubscribeUpdate::decode(bytes.unwrap()).unwrap().update_oneof.unwrap() {
            UpdateOneof::Transaction(update) => transactions.extend(update.transaction),
            UpdateOneof::BlockMeta(meta) => blocks
                .push(SimulatedBlock { meta, transactions: std::mem::take(&mut transactions) }),
            _ => {}
        }
    }
    blocks
}

pub fn read_blocks(path: &Path) -> Vec<Block> {
    let mut blocks = Vec::new();
    files::read(path, |block| (blocks.push(block), true).1).unwrap();
    blocks
}

fn as_read(chain: &[SimulatedBlock]) -> Vec<Block> {
    let read = |block: &SimulatedBlock| {
        let (folder, updates) = (Folder::new(), updates(std::slice::from_ref(block)));
        folder.write(
            "block.geyser",
            updates.iter().flat_map(Message::encode_length_delimited_to_vec).collect::<Vec<_>>(),
        );
        let mut block = read_blocks(&folder.path("block.geyser")).remove(0);
        block.omitted.filter = Arc::default();
        block
    };
    chain.iter().map(read).collect()
}

/// Commits to a folder's Parquet store without waiting for a server to.
pub struct Writer {
    pub store: Store,
    journal: Journal,
}

impl Writer {
    pub fn new(folder: &Folder) -> Self {
        let path = folder.path("slotflow-data");
        Self {
            journal: Journal::open(&path).unwrap().0,
            store: Store::Parquet(ParquetStore::open(&path).unwrap()),
        }
    }

    pub async fn commit(&mut self, chain: &[SimulatedBlock]) {
        let blocks: Vec<_> = as_read(chain).into_iter().map(Arc::new).collect();
        let rows = blocks
            .iter()
            .map(|block| RowBuilder::default().build(block, &Decoders::default().current()).into());
        let entries = self.journal.append(&blocks).unwrap();
        self.store.commit(&Batch::new(entries.iter().cloned().zip(rows).collect())).await.unwrap();
        entries.iter().for_each(|entry| entry.release());
        self.journal.end_segment();
    }
}

/// Takes out what a message says twice, or says by leaving it out.
fn plain(bytes: &[u8], index: u32) -> SubscribeUpdateTransactionInfo {
    let mut info =
        SubscribeUpdateTransactionInfo { index: index.into(), ..Message::decode(bytes).unwrap() };
    if let Some(meta) = &mut info.meta {
        meta.return_data_none = false;
        meta.inner_instructions.retain(|group| !group.instructions.is_empty());
        for balances in [&mut meta.pre_token_balances, &mut meta.post_token_balances] {
            balances.sort_by_key(|balance| balance.account_index);
            for amount in balances.iter_mut().flat_map(|balance| &mut balance.ui_token_amount) {
                (amount.ui_amount, amount.ui_amount_string) = (0.0, String::new());
            }
        }
    }
    info
}

pub async fn assert_rebuilt(store: Committed, chain: &[SimulatedBlock]) {
    assert_rebuilt_blocks(store, &as_read(chain)).await;
}

/// Checks that the store gives back these blocks, field for field as prost decodes them.
pub async fn assert_rebuilt_blocks(store: Committed, blocks: &[Block]) {
    let catalog =
        Catalog::new(store, Vec::new(), &Filter::default(), Decoders::default(), Arc::default()).0;
    let engine = Engine::new(catalog.into(), tokio::runtime::Handle::current()).unwrap();
    let mut rebuilt: Vec<Arc<Block>> = Vec::new();
    while let (more, _) =
        engine.blocks(rebuilt.last().map_or(0, |block| block.slot() + 1), None).await.unwrap()
        && !more.is_empty()
    {
        rebuilt.extend(more);
    }
    assert_eq!(rebuilt.len(), blocks.len());
    for (rebuilt, block) in rebuilt.iter().zip(blocks) {
        assert!(rebuilt.header == block.header, "the header of {}", block.slot());
        assert_eq!(rebuilt.transactions.len(), block.transactions.len());
        for (rebuilt, original) in rebuilt.transactions.iter().zip(&block.transactions) {
            assert_eq!(
                plain(&rebuilt.bytes, rebuilt.index),
                plain(&original.bytes, original.index),
                "in {}",
                block.slot()
            );
        }
    }
}
