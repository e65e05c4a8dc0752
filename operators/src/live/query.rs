//! The query of a subscription: spray's format, with the SQD portal's logs and rewards.
//!
//! A query is read straight into the form that it is matched in. Lists are sorted, so two queries
//! that differ only in order or spelling are equal and can share their work.

use serde::Deserialize;
use slotflow_chain::transaction::LogKind;

use super::arguments::{Condition, Join};
use super::filter::{Account, Filter, Name, Prefix, Text};

/// The most item requests in one query.
pub const MAX_REQUESTS: usize = 100;

/// Why a query is refused.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    /// It is not in the format. The message gives the path to the fault.
    #[error(transparent)]
    Shape(#[from] serde_path_to_error::Error<serde_json::Error>),
    /// It has more than [`MAX_REQUESTS`] item requests.
    #[error("query contains {0} item requests, but only {MAX_REQUESTS} is allowed")]
    TooManyRequests(usize),
    /// It has more than that many conditions on arguments.
    #[error("query contains more than {MAX_REQUESTS} conditions in `args`")]
    TooManyConditions,
}

/// Declares JSON objects whose keys are camelCase, optional and checked.
macro_rules! objects {
    ($($(#[$meta:meta])* $vis:vis $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
        #[serde(rename_all = "camelCase", default, deny_unknown_fields, expecting = "an object")]
        $vis struct $name { $(pub(super) $field: $type),* }
    )*};
}

/// Declares which fields of an item can be selected.
macro_rules! field_sets {
    ($($name:ident { $($field:ident),* $(,)? })*) => {
        objects! { $(#[derive(Copy)] pub(super) $name { $($field: bool),* })* }
    };
}

objects! {
    /// What a subscriber wants.
    pub Query {
        fields: Fields,
        include_all_blocks: bool,
        transactions: Vec<TransactionRequest>,
        instructions: Vec<InstructionRequest>,
        balances: Vec<BalanceRequest>,
        token_balances: Vec<TokenBalanceRequest>,
        logs: Vec<LogRequest>,
        events: Vec<EventRequest>,
        rewards: Vec<RewardRequest>,
    }

    #[derive(Copy)]
    pub(super) Fields {
        block: BlockFields,
        transaction: TransactionFields,
        instruction: InstructionFields,
        balance: BalanceFields,
        token_balance: TokenBalanceFields,
        log: LogFields,
        event: EventFields,
        reward: RewardFields,
    }

    pub(super) TransactionRequest {
        fee_payer: Filter<Account>,
        account: Filter<Account>,
        watchlist: Filter<Text>,
        mentions_account: Filter<Account>,
        instructions: bool,
        balances: bool,
        token_balances: bool,
        logs: bool,
    }

    pub(super) InstructionRequest {
        program_id: Filter<Account>,
        discriminator: Filter<Prefix<0>>,
        d1: Filter<Prefix<1>>,
        d2: Filter<Prefix<2>>,
        d4: Filter<Prefix<4>>,
        d8: Filter<Prefix<8>>,
        a0: Filter<Account>,
        a1: Filter<Account>,
        a2: Filter<Account>,
        a3: Filter<Account>,
        a4: Filter<Account>,
        a5: Filter<Account>,
        a6: Filter<Account>,
        a7: Filter<Account>,
        a8: Filter<Account>,
        a9: Filter<Account>,
        a10: Filter<Account>,
        a11: Filter<Account>,
        a12: Filter<Account>,
        a13: Filter<Account>,
        a14: Filter<Account>,
        a15: Filter<Account>,
        account: Filter<Account>,
        watchlist: Filter<Text>,
        mentions_account: Filter<Account>,
        is_committed: Option<bool>,
        protocol: Filter<Name>,
        name: Filter<Name>,
        args: Vec<Condition>,
        args_join: Join,
        transaction: bool,
        transaction_instructions: bool,
        transaction_balances: bool,
        transaction_token_balances: bool,
        inner_instructions: bool,
        parent_instructions: bool,
        logs: bool,
    }

    pub(super) BalanceRequest {
        account: Filter<Account>,
        transaction: bool,
        transaction_instructions: bool,
    }

    pub(super) TokenBalanceRequest {
        account: Filter<Account>,
        pre_mint: Filter<Text>,
        post_mint: Filter<Text>,
        pre_owner: Filter<Text>,
        post_owner: Filter<Text>,
        pre_program_id: Filter<Text>,
        post_program_id: Filter<Text>,
        transaction: bool,
        transaction_instructions: bool,
        transaction_balances: bool,
        transaction_token_balances: bool,
    }

    pub(super) LogRequest {
        program_id: Filter<Account>,
        kind: Option<Vec<LogKind>>,
        transaction: bool,
        instruction: bool,
    }

    pub(super) EventRequest {
        program_id: Filter<Account>,
        is_committed: Option<bool>,
        protocol: Filter<Name>,
        name: Filter<Name>,
        args: Vec<Condition>,
        args_join: Join,
        transaction: bool,
        instruction: bool,
    }

    pub(super) RewardRequest {
        pubkey: Filter<Text>,
    }
}

field_sets! {
    BlockFields { number, hash, parent_number, parent_hash, height, timestamp }
    TransactionFields {
        transaction_index, version, account_keys, address_table_lookups, num_required_signatures,
        num_readonly_signed_accounts, num_readonly_unsigned_accounts, recent_blockhash, signatures,
        err, fee, compute_units_consumed, loaded_addresses, fee_payer, has_dropped_log_messages,
    }
    InstructionFields {
        transaction_index, instruction_address, program_id, accounts, data, d1, d2, d4, d8, error,
        compute_units_consumed, is_committed, has_dropped_log_messages, protocol, name, args, decoded,
    }
    BalanceFields { transaction_index, account, pre, post }
    TokenBalanceFields {
        transaction_index, account, pre_mint, post_mint, pre_program_id, post_program_id,
        pre_owner, post_owner, pre_decimals, post_decimals, pre_amount, post_amount,
    }
    LogFields { transaction_index, log_index, instruction_address, program_id, kind, message }
    EventFields {
        transaction_index, event_index, instruction_address, program_id, is_committed, protocol, name,
        args, decoded,
    }
    RewardFields { pubkey, lamports, post_balance, reward_type, commission }
}

impl Query {
    /// Reads and checks a query.
    pub fn from_json(text: &str) -> Result<Self, QueryError> {
        let json = &mut serde_json::Deserializer::from_str(text);
        let query: Self = serde_path_to_error::deserialize(json)?;
        let conditions = query.instructions.iter().map(|request| request.args.len());
        let conditions = conditions.chain(query.events.iter().map(|request| request.args.len()));
        if conditions.sum::<usize>() > MAX_REQUESTS {
            return Err(QueryError::TooManyConditions);
        }
        match query.transaction_requests() + query.rewards.len() {
            0..=MAX_REQUESTS => Ok(query),
            requests => Err(QueryError::TooManyRequests(requests)),
        }
    }

    /// The watchlists that it names.
    pub fn watchlists(&self) -> impl Iterator<Item = &str> {
        let filters = self.transactions.iter().map(|request| &request.watchlist);
        let filters = filters.chain(self.instructions.iter().map(|request| &request.watchlist));
        filters.flat_map(Filter::values).flatten().flat_map(|name| str::from_utf8(&name.0))
    }

    /// How many of its requests are for parts of a transaction.
    pub(super) fn transaction_requests(&self) -> usize {
        self.transactions.len()
            + self.instructions.len()
            + self.balances.len()
            + self.token_balances.len()
            + self.logs.len()
            + self.events.len()
    }
}

impl InstructionRequest {
    /// The filters on the account at each position.
    pub(super) fn positions(&self) -> [&Filter<Account>; 16] {
        [
            &self.a0, &self.a1, &self.a2, &self.a3, &self.a4, &self.a5, &self.a6, &self.a7,
            &self.a8, &self.a9, &self.a10, &self.a11, &self.a12, &self.a13, &self.a14, &self.a15,
        ]
    }
}

impl TokenBalanceRequest {
    /// The filters on text, most selective first.
    pub(super) fn texts(&self) -> [&Filter<Text>; 6] {
        [
            &self.pre_owner,
            &self.post_owner,
            &self.pre_mint,
            &self.post_mint,
            &self.pre_program_id,
            &self.post_program_id,
        ]
    }
}
