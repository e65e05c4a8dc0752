//! Turns rows of the tables back into blocks, so that history can go through the live matcher.
//!
//! A transaction comes back as Geyser's message, less only the token amounts that it repeats as
//! decimal fractions. Where a table was not kept, it comes back without that part.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Int64Type, UInt32Type, UInt64Type};
use foldhash::HashMap;
use slotflow_chain::protobuf::Writer;
use slotflow_chain::rows::{Cells, slots, span, tx_indexes};
use slotflow_chain::tables::Table;
use slotflow_chain::transaction::{Call, Failure, LogKind, Side, Signed};
use slotflow_chain::{
    Block, BlockHeader, Omitted, RawTransaction, Reward, RewardKind, Slot, base58,
};

use super::frames;
use super::transactions::LookupEntry;

/// The stored rows of a transaction do not fit together.
#[derive(Debug, thiserror::Error)]
#[error(
    "the rows of transaction {index} of slot {slot} do not fit together: run `slotflow verify`"
)]
pub struct Damaged {
    slot: Slot,
    index: u32,
}

/// Declares the columns of a table that are read, which are then looked up by name only once.
macro_rules! cells {
    ($($name:ident { $($column:ident),* })*) => {$(
        struct $name<'a> { $($column: Cells<'a>),* }

        impl<'a> $name<'a> {
            fn new(rows: &'a RecordBatch) -> Self {
                Self { $($column: Cells(&rows[stringify!($column)])),* }
            }
        }
    )*};
}

cells! {
    Blocks { block_time, blockhash, parent_slot, parent_hash, block_height, transaction_count }
    Rewards { pubkey, lamports, post_balance, reward_type, commission }
    Transactions {
        signature, cosignatures, accounts, version, recent_blockhash, lookups, error, fee,
        compute_units, cost_units, loaded_writable_count, loaded_readonly_count,
        required_signatures, readonly_signed_accounts, readonly_unsigned_accounts, v1_priority_fee,
        v1_compute_unit_limit, v1_loaded_accounts_data_size_limit, v1_heap_size, is_vote, log_count,
        pre_balances, return_program_id, return_data, frames, raw
    }
    Instructions { path, program_id, accounts, data }
    Logs { log_index, kind, message }
    Balances { account_index, post }
    TokenBalances {
        account_index, pre_mint, pre_owner, pre_program_id, pre_decimals, pre_amount, post_mint,
        post_owner, post_program_id, post_decimals, post_amount
    }
}

struct Tables<'a> {
    transactions: Transactions<'a>,
    instructions: Instructions<'a>,
    logs: Logs<'a>,
    balances: Balances<'a>,
    token_balances: TokenBalances<'a>,
    /// The place of each account of the transaction at hand.
    places: HashMap<&'a str, u8>,
}

/// The blocks of some rows. Each table's are in chain order, and the tables in that of `Table::RAW`.
pub fn rebuild(tables: &[RecordBatch; Table::RAW.len()]) -> Result<Vec<Block>, Damaged> {
    let of = |table: Table| &tables[table as usize];
    let mut cells = Tables {
        transactions: Transactions::new(of(Table::Transactions)),
        instructions: Instructions::new(of(Table::Instructions)),
        logs: Logs::new(of(Table::Logs)),
        balances: Balances::new(of(Table::Balances)),
        token_balances: TokenBalances::new(of(Table::TokenBalances)),
        places: HashMap::default(),
    };
    let (blocks, rewards) = (Blocks::new(of(Table::Blocks)), Rewards::new(of(Table::Rewards)));
    let block = |(row, &slot): (usize, &Slot)| {
        let in_slot = |table: Table| span(slots(of(table)), slot..=slot);
        let parts = [Table::Instructions, Table::Logs, Table::Balances, Table::TokenBalances]
            .map(|table| (in_slot(table).start, &tx_indexes(of(table))[in_slot(table)]));
        let indexes = tx_indexes(of(Table::Transactions));
        let transaction = |row: usize| {
            let index = indexes[row];
            let rows = parts.map(|(start, indexes)| {
                let rows = span(indexes, index..=index);
                start + rows.start..start + rows.end
            });
            let bytes = cells.transaction(row, index, rows).ok_or(Damaged { slot, index })?;
            Ok(RawTransaction { index, bytes: bytes.into() })
        };
        let header = BlockHeader {
            slot,
            hash: blocks.blockhash.text(row).unwrap_or_default().into(),
            parent_slot: blocks.parent_slot.u64(row).unwrap_or_default(),
            parent_hash: blocks.parent_hash.text(row).unwrap_or_default().into(),
            height: blocks.block_height.u64(row),
            time: blocks.block_time.seconds(row),
            transaction_count: blocks.transaction_count.u32(row).unwrap_or_default(),
            rewards: in_slot(Table::Rewards).map(|row| rewards.reward(row)).collect(),
        };
        Ok(Block {
            header: Arc::new(header),
            transactions: in_slot(Table::Transactions)
                .map(transaction)
                .collect::<Result<_, _>>()?,
            omitted: Omitted::default(),
        })
    };
    slots(of(Table::Blocks)).iter().enumerate().map(block).collect()
}

impl Rewards<'_> {
    fn reward(&self, row: usize) -> Reward {
        Reward {
            pubkey: self.pubkey.text(row).unwrap_or_default().into(),
            lamports: self.lamports.number::<Int64Type>(row).unwrap_or_default(),
            post_balance: self.post_balance.u64(row).unwrap_or_default(),
            kind: self.reward_type.text(row).map(RewardKind::named),
            commission: self.commission.u8(row),
        }
    }
}

impl<'a> Tables<'a> {
    fn transaction(&mut self, row: usize, index: u32, rows: [Range<usize>; 4]) -> Option<Vec<u8>> {
        let [instructions, logs, balances, token_balances] = rows;
        let own = &self.transactions;
        if let Some(raw) = own.raw.bytes(row) {
            return Some(raw.to_vec());
        }
        self.places.clear();
        self.places.extend(own.accounts.texts(row).zip(0..=u8::MAX));
        let mut keys: Vec<_> =
            own.accounts.texts(row).map(base58::decode_address).collect::<Option<_>>()?;
        let mut split_off = |count: Cells<'_>| {
            Some(keys.split_off(keys.len().checked_sub(count.u32(row)? as usize)?))
        };
        let (readonly, writable) =
            (split_off(own.loaded_readonly_count)?, split_off(own.loaded_writable_count)?);

        let frames = own.frames.bytes(row)?;
        let unrecorded = frames::unrecorded(frames);
        let (mut calls, mut inner) = (Vec::new(), Vec::<(u32, Call)>::new());
        for at in instructions.clone() {
            let path = self.instructions.path.numbers::<UInt32Type>(at);
            let call =
                self.call(at, (path.len() > 1 && !unrecorded.stack_heights).then_some(path.len()))?;
            match path {
                [_] => calls.push(call),
                _ => inner.push((*path.first()?, call)),
            }
        }
        let signed = own.signed(row, keys, calls)?;

        let mut out = Writer(Vec::with_capacity(4096));
        out.bytes(1, &signed.signatures[0]);
        out.int(2, own.is_vote.flag(row)?);
        out.nested(3, |out| signed.write(out));
        out.nested(4, |out| {
            if let Some(error) = own.error.text(row) {
                let failure = Failure::encode(&serde_json::from_str(error).ok()?);
                out.nested(1, |out| out.bytes(1, failure));
            }
            out.int(2, own.fee.u64(row)?);
            let mut lamports = own.pre_balances.numbers::<UInt64Type>(row).to_vec();
            out.packed(Side::Pre as u64, &lamports);
            for at in balances {
                let account = self.balances.account_index.u32(at)? as usize;
                *lamports.get_mut(account)? = self.balances.post.u64(at)?;
            }
            out.packed(Side::Post as u64, &lamports);
            for group in inner.chunk_by(|a, b| a.0 == b.0) {
                out.nested(5, |out| {
                    out.int(1, group[0].0);
                    group.iter().for_each(|(_, call)| call.write(2, out));
                });
            }
            let has_log =
                logs.len() == own.log_count.u32(row)? as usize && !instructions.is_empty();
            if has_log {
                self.write_log(frames, instructions, logs, out)?;
            }
            self.token_balances.write(token_balances, out)?;
            out.int(10, unrecorded.inner_instructions);
            out.int(11, unrecorded.logs || (!has_log && frames::lines(frames).next().is_some()));
            writable.iter().for_each(|key| out.bytes(12, key));
            readonly.iter().for_each(|key| out.bytes(13, key));
            if let Some(program) = own.return_program_id.text(row) {
                let (program, data) =
                    (base58::decode_address(program)?, own.return_data.bytes(row)?);
                out.nested(14, |out| {
                    out.bytes(1, program);
                    out.bytes(2, data);
                });
            }
            out.optional_int(16, own.compute_units.u64(row));
            out.optional_int(17, own.cost_units.u64(row));
            Some(())
        })?;
        out.int(5, index);
        Some(out.0)
    }

    fn call(&self, row: usize, stack_height: Option<usize>) -> Option<Call> {
        let place = |text: &str| self.places.get(text).copied();
        Some(Call {
            program: place(self.instructions.program_id.text(row)?)?,
            accounts: self.instructions.accounts.texts(row).map(place).collect::<Option<_>>()?,
            data: self.instructions.data.bytes(row).map(<[u8]>::to_vec),
            stack_height: stack_height.map(|height| height as u32),
        })
    }

    /// Interleaves the rows of `logs` with the packed lines.
    fn write_log(
        &self,
        frames: &[u8],
        instructions: Range<usize>,
        rows: Range<usize>,
        out: &mut Writer,
    ) -> Option<()> {
        let called = instructions.filter_map(|row| self.instructions.program_id.text(row));
        let programs = frames::distinct(called);
        let (mut rows, mut packed) = (rows.peekable(), frames::lines(frames));
        for index in 0.. {
            if let Some(row) = rows.next_if(|&row| self.logs.log_index.u32(row) == Some(index)) {
                let (name, message) = (self.logs.kind.text(row)?, self.logs.message.text(row)?);
                let kind = LogKind::ALL.into_iter().find(|kind| kind.name() == name)?;
                out.nested(6, |out| {
                    out.0.extend_from_slice(kind.prefix().as_bytes());
                    out.0.extend_from_slice(message.as_bytes());
                });
            } else if let Some(line) = packed.next() {
                out.nested(6, |out| frames::unpack(line, &programs, &mut out.0))?;
            } else {
                break;
            }
        }
        rows.peek().is_none().then_some(())
    }
}

impl Transactions<'_> {
    fn signed(&self, row: usize, keys: Vec<[u8; 32]>, calls: Vec<Call>) -> Option<Signed> {
        let signatures =
            [self.signature.text(row)?].into_iter().chain(self.cosignatures.texts(row));
        let signatures = signatures.map(|text| Some(base58::decode_signature(text)?.to_vec()));
        let lookups: Vec<LookupEntry<Vec<u8>>> =
            serde_json::from_str(self.lookups.text(row).unwrap_or("[]")).ok()?;
        let lookups = lookups.into_iter().map(|LookupEntry { table, writable, readonly }| {
            Some([base58::decode_address(table)?.to_vec(), writable, readonly])
        });
        let version = self.version.text(row)?;
        let config = [
            self.v1_priority_fee,
            self.v1_compute_unit_limit,
            self.v1_loaded_accounts_data_size_limit,
            self.v1_heap_size,
        ];
        Some(Signed {
            signatures: signatures.collect::<Option<_>>()?,
            header: [
                self.required_signatures.u8(row)?,
                self.readonly_signed_accounts.u8(row)?,
                self.readonly_unsigned_accounts.u8(row)?,
            ],
            keys,
            recent_blockhash: base58::decode_address(self.recent_blockhash.text(row)?)?,
            calls,
            versioned: version != "legacy",
            lookups: lookups.collect::<Option<_>>()?,
            config: (version == "1").then(|| config.map(|column| column.u64(row))),
        })
    }
}

impl TokenBalances<'_> {
    fn write(&self, rows: Range<usize>, out: &mut Writer) -> Option<()> {
        let pre = [self.pre_mint, self.pre_owner, self.pre_program_id];
        let post = [self.post_mint, self.post_owner, self.post_program_id];
        let sides = [
            (7, pre, self.pre_decimals, self.pre_amount),
            (8, post, self.post_decimals, self.post_amount),
        ];
        for (field, texts, decimals, amount) in sides {
            for row in rows.clone() {
                let (texts, decimals) = (texts.map(|column| column.text(row)), decimals.u32(row));
                if texts == [None; 3] && decimals.is_none() {
                    continue;
                }
                let account = self.account_index.u32(row)?;
                out.nested(field, |out| {
                    out.int(1, account);
                    for (field, text) in [2, 4, 5].into_iter().zip(texts) {
                        text.inspect(|text| out.bytes(field, text));
                    }
                    let Some(decimals) = decimals else { return };
                    out.nested(3, |out| {
                        out.int(2, decimals);
                        amount.u64(row).inspect(|&n| out.bytes(3, itoa::Buffer::new().format(n)));
                    });
                });
            }
        }
        Some(())
    }
}
