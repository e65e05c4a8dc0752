//! The rows of `swaps`, case by case in process, and against the vaults on a whole chain.

use slotflow::Table;

use crate::support::script::{Script, anchor, bytes, key};
use crate::support::{Folder, Geyser, Server, blocks};

const AMOUNTS: &str = "pool mint_in amount_in mint_out amount_out fee fee_apart incomplete";

/// Its limits are nothing like what moves.
fn swap(name: &str) -> Vec<u8> {
    bytes![anchor(&format!("global:{name}")), [0x55; 16]]
}

fn numbers(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn pump_trade(lamports: u64, fee: u64, creator_fee: u64) -> Vec<u8> {
    let fees = bytes![key("fees"), numbers(&[95, fee]), key("dev"), numbers(&[5, creator_fee])];
    bytes![
        anchor("event:TradeEvent"),
        key("coin"),
        numbers(&[lamports, 0]),
        [0],
        key("alice"),
        [0; 40],
        fees
    ]
}

#[test]
fn a_pump_sell_has_its_sol_from_its_own_event_or_is_flagged() {
    let sell = |script: Script, tokens| {
        script.call("pump global fees coin curve vault own alice", swap("sell")).amount(
            ">token own vault alice",
            &[3],
            tokens,
        )
    };
    let start =
        Script::new().holds("own coin alice", 3_000_000, 0).holds("vault coin curve", 0, 3_000_000);
    let first = sell(start, 1_000_000).emits(">pump", &pump_trade(500_000_000, 9, 1));
    let both = sell(first, 2_000_000).truncated_after(0);
    assert_eq!(
        both.rows(Table::Swaps, AMOUNTS),
        [
            "curve coin 1000000 SOL 500000000 10 10 -",
            "curve coin 2000000 SOL - - - its event is missing"
        ]
    );
    assert_eq!(
        both.rows(
            Table::Swaps,
            "protocol trader fee_payer router side base_mint quote_mint price fee_mint"
        )[0],
        "pump_fun alice payer - sell coin SOL 0.5 SOL"
    );
    assert_eq!(both.failed().rows(Table::Swaps, AMOUNTS), [""; 0]);
}

#[test]
fn fees_that_are_paid_apart_are_not_in_the_amounts() {
    let buy = (Script::new()
        .call("bot", [])
        .call(">pump global fees coin curve vault own alice", swap("buy")))
    .amount(">>token vault own curve", &[3], 700)
    .amount(">>system alice curve", &[2, 0, 0, 0], 1000)
    .amount(">>system alice fees", &[2, 0, 0, 0], 10)
    .holds("vault coin curve", 700, 0);
    assert_eq!(
        buy.rows(Table::Swaps, "path router amount_in amount_out side"),
        ["[0,0] bot 1000 700 buy"]
    );
    let oldest_event = &pump_trade(1000, 0, 0)[..8 + 121];
    assert_eq!(
        buy.emits(">>pump", oldest_event).rows(Table::Swaps, AMOUNTS),
        ["curve SOL 1000 coin 700 10 10 -"]
    );

    // This pool calls SOL its base.
    let event = bytes![
        anchor("event:SellEvent"),
        numbers(&[0, 0, 0, 0, 0, 0, 0, 0, 20, 2, 5, 3, 0, 0]),
        [0; 192]
    ];
    let sell = (Script::new()
        .call("pumpswap pool alice config SOL coin a b va vb fees", swap("sell")))
    .amount(">token a va alice", &[3], 50)
    .amount(">token vb b pool", &[3], 997)
    .amount(">token vb fees pool", &[3], 3)
    .emits(">pumpswap", &event)
    .holds("va SOL pool", 0, 50)
    .holds("vb coin pool", 1000, 0);
    assert_eq!(
        sell.rows(Table::Swaps, "amount_in amount_out fee fee_apart fee_mint side base_mint"),
        ["50 1000 5 3 coin buy coin"]
    );
}

#[test]
fn an_instruction_with_two_pools_gives_a_row_for_each() {
    let traded = |fee| bytes![anchor("event:Traded"), [0; 97], numbers(&[fee, 1])];
    let vaults = |script: Script| {
        (script.holds("in1 USDC one", 0, 100).holds("mid1 coin one", 20, 0))
            .holds("mid2 coin two", 0, 20)
            .holds("out2 SOL two", 3, 0)
    };
    let orca = (Script::new()
        .call("orca one two x x x x x x a in1 mid1 mid2 out2 b alice", swap("two_hop_swap_v2")))
    .logs(&traded(4))
    .logs(&traded(6))
    .amount(">token a in1 alice", &[3], 100)
    .amount(">token mid1 mid2 one", &[3], 20)
    .amount(">token out2 b two", &[3], 3);
    assert_eq!(
        vaults(orca.clone()).rows(Table::Swaps, AMOUNTS),
        ["one USDC 100 coin 20 5 0 -", "two coin 20 SOL 3 7 0 -"]
    );
    let without_fees = ["one USDC 100 coin 20 - - -", "two coin 20 SOL 3 - - -"];
    assert_eq!(vaults(orca).truncated_after(1).rows(Table::Swaps, AMOUNTS), without_fees);

    let routed = (Script::new().call("clmm alice a USDC one two", swap("swap_router_base_in")))
        .amount(">token a in1 alice", &[3], 100)
        .amount(">token mid1 m one", &[3], 20)
        .amount(">token m mid2 alice", &[3], 20)
        .amount(">token out2 b two", &[3], 3);
    assert_eq!(vaults(routed).rows(Table::Swaps, AMOUNTS), without_fees);
}

#[test]
fn only_an_instructions_own_transfers_count() {
    let call = "raydium token pool authority orders va vb dex m m m m sa sb m a b alice";
    let script = (Script::new().call(call, bytes![[9], [0x55; 16]]).call(">dex", []))
        .amount(">>token sa va dex", &[3], 5000)
        .amount(">token a va alice", &[3], 10)
        .amount(">token vb b authority", &[3], 7)
        .amount("token a va alice", &[3], 900)
        .call(call, bytes![[9], [0x55; 16]])
        .holds("va coin authority", 0, 5910)
        .holds("vb USDC authority", 7, 0);
    assert_eq!(
        script.rows(Table::Swaps, AMOUNTS),
        ["pool coin 10 USDC 7 - - -", "pool - - - - - - it has no transfers"]
    );
}

#[test]
fn a_fee_that_is_taken_out_of_the_trade_is_in_what_the_trader_gave_and_not_in_what_arrived() {
    let script = (Script::new().call("damm pool a b x x va vb x x x x fees alice", swap("swap")))
        .logs(&bytes![anchor("event:Swap"), numbers(&[0, 0, 8, 2, 0])])
        .amount(">token a fees alice", &[3], 2)
        .call(">vaults", [])
        .amount(">>token a va alice", &[3], 998)
        .call(">vaults", [])
        .checked(">>token22 vb coin b vaults", 500)
        .holds("va USDC vaults", 0, 998)
        .holds("vb coin vaults", 500, 0)
        .holds("b coin alice", 0, 490);
    assert_eq!(script.rows(Table::Swaps, AMOUNTS), ["pool USDC 1000 coin 490 10 0 -"]);
}

#[test]
fn a_pool_that_keeps_the_fees_has_its_quote_from_its_event_or_is_flagged() {
    let buy = (Script::new()
        .call("pump global coin SOL x x curve vault qv alice own", swap("buy_v3")))
    .amount(">token vault own curve", &[3], 700)
    .amount(">system alice curve", &[2, 0, 0, 0], 1010)
    .holds("vault coin curve", 700, 0);
    assert_eq!(buy.rows(Table::Swaps, AMOUNTS), ["curve SOL - coin 700 - - its event is missing"]);
    let buy = buy.emits(">pump", &pump_trade(1000, 9, 1));
    assert_eq!(buy.rows(Table::Swaps, AMOUNTS), ["curve SOL 1000 coin 700 10 10 -"]);
    let past = buy.emits(">pump", &bytes![anchor("event:PostCompleteBuyEvent"), [0; 224]]);
    assert_eq!(
        past.rows(Table::Swaps, AMOUNTS),
        ["curve SOL - coin 700 - - it went past the end of its curve"]
    );

    let event = bytes![
        anchor("event:SellEvent"),
        numbers(&[0, 0, 0, 0, 0, 0, 0, 0, 20, 2, 5, 3, 1000, 997]),
        [0; 192]
    ];
    let sell = (Script::new()
        .call("pumpswap pool alice config coin SOL a b va vb", swap("sell_v2")))
    .amount(">token a va alice", &[3], 50)
    .amount(">token vb b pool", &[3], 997)
    .emits(">pumpswap", &event)
    .holds("va coin pool", 0, 50)
    .holds("vb USDC pool", 1000, 3);
    assert_eq!(sell.rows(Table::Swaps, AMOUNTS), ["pool coin 50 USDC 1000 5 3 -"]);
    let hops = Script::new().call("pumpswap alice", swap("multi_hop_swap"));
    assert_eq!(hops.rows(Table::Swaps, AMOUNTS), ["- - - - - - - its pools are not known"]);
}

#[test]
fn a_fee_is_on_the_side_that_its_event_says_and_is_never_taken_for_the_payment() {
    let trade = |call: &str, name: &str, event: &[u8]| {
        (Script::new().call(call, swap(name)).logs(event))
            .amount(">token a va alice", &[3], 100)
            .amount(">token vb b pool", &[3], 7)
            .holds("va USDC pool", 0, 100)
            .holds("vb coin pool", 50, 0)
    };
    for (zero_for_one, fees, expected) in
        [(1, [4, 0], "4 USDC"), (1, [0, 4], "4 coin"), (0, [0, 4], "4 USDC"), (0, [4, 0], "4 coin")]
    {
        let event =
            bytes![anchor("event:SwapEvent"), [0; 160], [zero_for_one], [0; 36], numbers(&fees)];
        let script = trade("clmm alice x pool a b va vb", "swap", &event);
        assert_eq!(script.rows(Table::Swaps, "fee fee_mint"), [expected]);
    }
    for (is_on_input, expected) in [(1, "5 USDC"), (0, "4 USDC")] {
        let event = bytes![anchor("event:SwapEvent"), [0; 145], numbers(&[4, 1]), [is_on_input]];
        let script = trade("cpmm alice x x pool a b va vb", "swap_base_input", &event);
        assert_eq!(script.rows(Table::Swaps, "fee fee_mint"), [expected]);
    }
    let sniped = trade("dbc x x pool a b vb va x x alice", "swap", &[]);
    let sniped = sniped.amount(">token vb referrer pool", &[3], 43);
    assert_eq!(sniped.rows(Table::Swaps, "amount_in amount_out"), ["100 7"]);
}

/// For each protocol: the successful swap instructions, the rows with both amounts, the pools that a
/// transaction traded with, and those of them whose vaults changed by other than the amounts.
pub async fn against_vaults(server: &Server) -> Vec<String> {
    let vaults = "associated_bonding_curve bonding_curve pool_base_token_account pool_quote_token_account reserve_x reserve_y \
        coin_vault pc_vault token_vault_a token_vault_b input_vault output_vault a_token_vault b_token_vault token_a_vault \
        token_b_vault base_vault quote_vault";
    let vaults: Vec<_> =
        vaults.split(' ').map(|name| format!("arg(args, 'accounts.{name}')")).collect();
    let sql = format!(
        "WITH calls AS (
           SELECT slot, tx_index, ordinal, protocol, [{}] AS vaults FROM instructions
           WHERE success AND regexp_like(name, '^(swap|two_hop|buy|sell)') AND protocol NOT LIKE 'jupiter%'
         ), held AS (
           SELECT slot, tx_index, account, coalesce(post_mint, pre_mint) AS mint,
             CAST(coalesce(post_amount, 0) AS DECIMAL(20, 0)) - CAST(coalesce(pre_amount, 0) AS DECIMAL(20, 0)) AS change FROM token_balances
           UNION ALL SELECT b.slot, b.tx_index, account, 'So11111111111111111111111111111111111111112', post - pre
           FROM balances b JOIN (SELECT DISTINCT slot, tx_index, pool FROM swaps WHERE protocol = 'pump_fun') s
             ON (b.slot, b.tx_index, account) = (s.slot, s.tx_index, pool)
         ), pools AS (
           SELECT DISTINCT s.slot, s.tx_index, s.protocol, pool, unnest(vaults) AS account FROM swaps s JOIN calls USING (slot, tx_index, ordinal)
         ), errors AS (
           SELECT slot, tx_index, protocol, pool, sum(change) AS error FROM (
             SELECT pools.slot, pools.tx_index, protocol, pool, mint, change FROM pools JOIN held USING (slot, tx_index, account)
             UNION ALL SELECT slot, tx_index, protocol, pool, mint_in, -CAST(amount_in AS DECIMAL(38, 0)) FROM swaps
             UNION ALL SELECT slot, tx_index, protocol, pool, mint_out, CAST(amount_out AS DECIMAL(38, 0)) FROM swaps
           ) GROUP BY slot, tx_index, protocol, pool, mint
         )
         SELECT c.protocol, calls, whole, pools, differing FROM (SELECT protocol, count(*) AS calls FROM calls GROUP BY 1) c
         LEFT JOIN (SELECT protocol, count(amount_in + amount_out) AS whole FROM swaps GROUP BY 1) w ON w.protocol = c.protocol
         LEFT JOIN (SELECT protocol, count(*) AS pools, count(*) FILTER (WHERE differs) AS differing FROM (
           SELECT protocol, bool_or(error <> 0) AS differs FROM errors GROUP BY slot, tx_index, protocol, pool) GROUP BY 1) e ON e.protocol = c.protocol
         ORDER BY 1",
        vaults.join(", ")
    );
    server.lines(&sql).await
}

#[tokio::test(flavor = "multi_thread")]
async fn every_simulated_swap_agrees_with_its_vaults_and_a_route_is_its_legs() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(6, 3, 150));
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[2].meta.slot).await;
    let protocols = against_vaults(&server).await;
    assert_eq!(protocols.len(), 6);
    for line in protocols {
        let [_, calls, whole, _, differing] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        assert_eq!((whole, differing), (calls, "0"), "{line}");
    }
    let legs = "SELECT program_id, mint_in, amount_in, amount_out FROM swaps WHERE router LIKE 'JUP6%' ORDER BY slot, tx_index, swap_index";
    let events = "SELECT args->>'amm' AS amm, args->>'input_mint' AS mint, arg_int(args, 'inputAmount') AS a, arg_int(args, 'output_amount') AS b
        FROM events WHERE success AND protocol = 'jupiter_v6' ORDER BY slot, tx_index, event_index";
    assert!(server.lines(legs).await.len() > 50);
    assert_eq!(server.lines(legs).await, server.lines(events).await);
}
