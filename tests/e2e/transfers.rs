//! The rows of `transfers`, case by case in process, and against the balances on a whole chain.

use slotflow::Table;

use crate::support::script::{Script, bytes, key};
use crate::support::{Backend, Folder, Geyser, Server, blocks};

const RENT: u64 = 2_039_280;
const SEND: &[u8] = &[2, 0, 0, 0];

fn transfers(script: &Script) -> Vec<String> {
    script.rows(Table::Transfers, "ordinal kind source destination amount mint")
}

fn funding(lamports: u64) -> Vec<u8> {
    bytes![[0; 4], lamports.to_le_bytes(), 165u64.to_le_bytes(), key("token")]
}

#[test]
fn an_account_that_is_opened_and_closed_within_has_its_owner_mint_and_decimals() {
    let script = (Script::new().call("system payer temp", funding(RENT)))
        .call("token temp coin", bytes![[18], key("alice")])
        .call("app", [])
        .amount(">token vault temp pool", &[3], 70)
        .amount("token temp coin alice", &[8], 30)
        .amount("token temp bobs alice", &[3], 40)
        .call("token temp payer alice", [9])
        .holds("vault coin pool", 100, 30)
        .holds("bobs coin bob", 0, 40);
    assert_eq!(
        script.rows(
            Table::Transfers,
            "ordinal kind source source_owner destination destination_owner amount mint decimals"
        ),
        [
            "0 fund payer payer temp alice 2039280 - 9",
            "3 token vault pool temp alice 70 coin 6",
            "4 burn temp alice - - 30 coin 6",
            "5 token temp alice bobs bob 40 coin 6",
            "6 close temp alice payer payer 2039280 - 9",
        ]
    );
    assert_eq!(transfers(&script.failed()), [""; 0]);
}

#[test]
fn wrapped_sol_is_followed_through_initialise_sync_and_close() {
    let script = (Script::new().call("system payer temp", funding(RENT + 500)))
        .call("token temp SOL payer rent", [1])
        .amount("system payer temp", SEND, 200)
        .call("token temp", [17])
        .amount("token temp vault payer", &[3], 600)
        .call("token temp payer payer", [9])
        .lamports("payer", 10_000_000, -600)
        .lamports("vault", RENT, 600)
        .holds("vault SOL pool", 0, 600);
    assert_eq!(
        transfers(&script),
        [
            "0 fund payer temp 2039780 -",
            "1 wrap - temp 500 SOL",
            "2 sol payer temp 200 -",
            "3 wrap - temp 200 SOL",
            "4 token temp vault 600 SOL",
            "5 unwrap temp - 100 SOL",
            "5 close temp payer 2039380 -",
        ]
    );
}

#[test]
fn wrapping_is_right_for_lamports_that_came_earlier_and_at_another_rate_of_rent() {
    let earlier = Script::new().call("token own", [17]).lamports("own", RENT + 90, 0).holds(
        "own SOL alice",
        10,
        90,
    );
    assert_eq!(transfers(&earlier), ["0 wrap - own 80 SOL"]);

    let cheaper = (Script::new().call("system payer temp", funding(200_000 + 500)))
        .call("token temp SOL payer rent", [1])
        .amount("token temp vault payer", &[3], 500)
        .call("token temp payer payer", [9])
        .lamports("payer", 10_000_000, -500)
        .lamports("vault", 200_000, 500)
        .holds("vault SOL pool", 0, 500);
    assert_eq!(
        transfers(&cheaper),
        [
            "0 fund payer temp 200500 -",
            "1 wrap - temp 500 SOL",
            "2 token temp vault 500 SOL",
            "3 close temp payer 200000 -"
        ]
    );

    let part = (Script::new().amount("token own bob alice", &[45, 1], 30))
        .lamports("own", RENT + 50, -30)
        .lamports("bob", 0, 30)
        .holds("own SOL alice", 50, 20);
    assert_eq!(transfers(&part), ["0 unwrap own - 30 SOL", "0 sol own bob 30 -"]);
}

#[test]
fn a_token_2022_fee_is_found_from_the_balances_and_shared_as_the_mint_would() {
    // At 2.5%, rounded up.
    let script = (Script::new().checked("token22 a coin b alice", 1001))
        .checked("token22 a coin b alice", 100_000)
        .holds("a coin alice", 101_001, 0)
        .holds("b coin bob", 0, 101_001 - 2526);
    assert_eq!(
        script.rows(Table::Transfers, "kind amount"),
        ["token 1001", "transfer_fee 26", "token 100000", "transfer_fee 2500"]
    );

    let script = (Script::new().call(
        "token22 a coin b alice",
        bytes![[26, 1], 100u64.to_le_bytes(), [6], 4u64.to_le_bytes()],
    ))
    .checked("token22 b coin c bob", 96)
    .call("token22 coin d admin", [26, 2])
    .holds("a coin alice", 100, 0)
    .holds("b coin bob", 0, 0)
    .holds("c coin carol", 0, 92)
    .holds("d coin admin", 0, 55);
    assert_eq!(
        transfers(&script),
        [
            "0 token a b 100 coin",
            "0 transfer_fee b - 4 coin",
            "1 token b c 96 coin",
            "1 transfer_fee c - 4 coin",
            "2 fee_withdrawal - d 55 coin"
        ]
    );
}

#[test]
fn a_batch_a_handover_and_a_change_that_nothing_explains() {
    let batch = bytes![
        [255, 3, 9, 7],
        9u64.to_le_bytes(),
        [2, 35, 6, 2, 1],
        key("carol"),
        [3, 9, 3],
        4u64.to_le_bytes()
    ];
    let script = (Script::new().call("token coin a admin a alice a b carol", batch))
        .holds("a coin alice", 0, 5)
        .holds("b coin bob", 0, 6);
    assert_eq!(
        script.rows(Table::Transfers, "ordinal kind source_owner destination_owner amount"),
        ["0 mint - alice 9", "0 token carol bob 4", "- unexplained - bob 2"]
    );
}

#[test]
fn lamports_that_a_program_moves_itself_are_paired_only_where_that_is_certain() {
    let script = (Script::new().call("router vault a b", []).call(">app vault a b", []))
        .amount("staking stake a clock history payer", &[4, 0, 0, 0], 3)
        .lamports("stake", 3, -3)
        .lamports("vault", 100, -30)
        .lamports("a", 0, 23)
        .lamports("b", 0, 10);
    assert_eq!(
        transfers(&script),
        ["2 stake stake a 3 -", "1 direct vault a 20 -", "1 direct vault b 10 -"]
    );
    let crossed = script.lamports("other", 5, -5).lamports("b", 0, 15);
    assert_eq!(
        transfers(&crossed)[1..],
        ["1 direct vault - 30 -", "- direct other - 5 -", "- direct - a 20 -", "- direct - b 15 -"]
    );
}

/// How many token accounts changed in successful transactions, and how many of those, and of lamport
/// balances, the transfers that instructions gave do not add up for.
pub async fn reconcile(server: &Server) -> [String; 3] {
    let flows = |filter: &str| {
        format!(
        "SELECT slot, tx_index, destination AS account, CAST(amount AS DECIMAL(38, 0)) AS change FROM transfers WHERE {filter}
         UNION ALL SELECT slot, tx_index, source, -CAST(amount AS DECIMAL(38, 0)) FROM transfers WHERE {filter}"
    )
    };
    let unbalanced = |flows: String, changes: &str| {
        format!(
        "SELECT count(*) FROM (SELECT 1 FROM ({flows} UNION ALL {changes}) f JOIN transactions USING (slot, tx_index)
         WHERE success AND account IS NOT NULL GROUP BY f.slot, f.tx_index, account HAVING sum(change) <> 0)"
    )
    };
    let tokens = "SELECT slot, tx_index, account, CAST(coalesce(pre_amount, 0) AS DECIMAL(20, 0)) - CAST(coalesce(post_amount, 0) AS DECIMAL(20, 0)) FROM token_balances";
    let lamports = "SELECT slot, tx_index, account, pre - post FROM balances
        UNION ALL SELECT slot, tx_index, fee_payer, -CAST(fee AS DECIMAL(38, 0)) FROM transactions";
    let is_lamports = "kind IN ('sol', 'fund', 'close', 'stake', 'direct')";
    let changed = "SELECT count(*) FROM token_balances JOIN transactions USING (slot, tx_index) WHERE success AND pre_amount IS DISTINCT FROM post_amount";
    let mut counts = Vec::new();
    for sql in [
        changed.into(),
        unbalanced(flows("mint IS NOT NULL AND kind <> 'unexplained'"), tokens),
        unbalanced(
            flows(&format!("{is_lamports} OR (kind = 'token' AND mint LIKE 'So1111%')")),
            lamports,
        ),
    ] {
        counts.extend(server.lines(&sql).await);
    }
    counts.try_into().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_add_up_to_every_change_of_balance_and_are_found_by_owner() {
    for backend in Backend::BOTH {
        let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(5, 4, 100));
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        geyser.finalize(&chain).await;
        server.reach("/store/committed", chain[3].meta.slot).await;
        let [changed, tokens, lamports] = reconcile(&server).await;
        assert!(changed.parse::<u32>().unwrap() > 500);
        assert_eq!([tokens, lamports], ["0", "0"]);
        for (table, column) in [
            ("transfers", "destination_owner"),
            ("transfers", "mint"),
            ("swaps", "mint_out"),
            ("swaps", "pool"),
        ] {
            let counts = format!(
                "SELECT {column}, count(*) AS n FROM {table} WHERE {column} IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3"
            );
            for row in server.rows(&counts).await {
                let found = format!(
                    "SELECT slot FROM {table} WHERE {column} = '{}'",
                    row[column].as_str().unwrap()
                );
                assert_eq!(row["n"], server.rows(&found).await.len(), "{found}");
            }
        }
    }
}

#[test]
fn an_account_that_is_opened_again_is_funded_for_its_new_owner() {
    let script = (Script::new().call("token own payer alice", [9]))
        .call("system payer own", funding(RENT))
        .call("token own coin", bytes![[18], key("bob")])
        .lamports("own", RENT, 0)
        .holds("own coin alice", 0, -1)
        .holds("own coin bob", -1, 0);
    assert_eq!(
        script.rows(Table::Transfers, "kind source_owner destination_owner"),
        ["close alice payer", "fund payer bob"]
    );
}

#[test]
fn excess_lamports_go_where_they_were_withdrawn_to_before_a_close_too() {
    let withdrawn = Script::new().call("token own bob alice", [38]).lamports("bob", 1, 90);
    let kept = withdrawn.clone().lamports("own", RENT + 90, -90);
    assert_eq!(transfers(&kept), ["0 sol own bob 90 -"]);
    let closed = (withdrawn.call("token own alice alice", [9]))
        .lamports("own", RENT + 90, -(RENT as i64) - 90)
        .lamports("alice", 0, RENT as i64);
    assert_eq!(transfers(&closed), ["0 sol own bob 90 -", "1 close own alice 2039280 -"]);
}

#[test]
fn a_mint_that_is_initialised_in_a_batch_is_a_new_token() {
    let member = bytes![[20, 5], key("alice"), [0]];
    let script = Script::new().call("token coin", bytes![[255, 1, member.len() as u8], member]);
    assert_eq!(script.rows(Table::TokenChanges, "mint decimals"), ["coin 5"]);
}
