//! Decoding, on real mainnet blocks and transactions, which are not part of the project.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::mainnet::data;
use crate::support::{Folder, Server, eventually};

const SOL: &str = "So11111111111111111111111111111111111111112";

fn json_files(path: &Path) -> Vec<PathBuf> {
    let mut found: Vec<_> = path.read_dir().map_or(vec![path.into()], |entries| {
        entries.flat_map(|entry| json_files(&entry.unwrap().path())).collect()
    });
    found.sort();
    found
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

async fn serve(folder: &Folder, files: &Path, blocks: usize, more: &str) -> Server {
    let server =
        folder.run(&format!("sources: {{real: {{files: '{}'}}}}\n{more}", files.display())).await;
    eventually("every block", async || {
        (server.rows("SELECT slot FROM blocks").await.len() == blocks).then_some(())
    })
    .await;
    server
}

/// All the single transactions, in one block.
async fn serve_singles(folder: &Folder, data: &Path) -> Server {
    let each = json_files(&data.join("transactions")).into_iter().map(|path| read(&path));
    let entries = each.flat_map(|file| {
        file.as_array().cloned().unwrap_or(vec![file.get("result").unwrap_or(&file).clone()])
    });
    let entries: Vec<_> = entries.filter(|entry| entry.get("transaction").is_some()).collect();
    let block = json!({"blockhash": "b", "previousBlockhash": "a", "parentSlot": 9, "transactions": entries});
    folder.write("10.json", block.to_string());
    serve(folder, &folder.path("10.json"), 1, "").await
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_explain_every_balance_and_swaps_agree_with_their_vaults() {
    let Some(data) = data() else { return };
    let folder = Folder::new();
    let server = serve(&folder, &data.join("blocks"), 5, "").await;
    assert_eq!(crate::transfers::reconcile(&server).await, ["1566", "0", "0"]);
    let expected = [
        // A part of the input goes to the protocol's own account, and not to the vault.
        "meteora_damm_v1 2 2 2 2",
        "meteora_damm_v2 2 2 2 0",
        "meteora_dbc 1 1 1 0",
        "meteora_dlmm 20 20 20 0",
        "pump_amm 56 56 54 0",
        "pump_fun 41 41 33 0",
        "raydium_amm_v3 70 70 68 0",
        "raydium_amm_v4 180 180 169 0",
        "raydium_cp_swap 3 3 3 0",
        "whirlpool 27 27 27 0",
    ];
    assert_eq!(crate::swaps::against_vaults(&server).await, expected);
    assert!(crate::candles::assert_candles(&server, 60).await > 200);
    let unnamed = "SELECT protocol, undecoded FROM decode_coverage WHERE protocol IS NOT NULL AND undecoded > 0";
    assert_eq!(server.lines(unnamed).await, ["token_metadata 4"]);

    let folder = Folder::new();
    let server = serve_singles(&folder, &data).await;
    assert_eq!(crate::transfers::reconcile(&server).await[1..], ["0", "0"]);
    assert_eq!(server.lines("SELECT count(incomplete) FROM swaps").await, ["0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn other_projects_expected_values_are_met() {
    let Some(data) = data() else { return };
    let (folder, expected) = (Folder::new(), |name: &str| {
        read(&data.join("expected").join(name)).as_array().unwrap().clone()
    });
    let server = serve_singles(&folder, &data).await;
    let of = async |columns: &str, signature: &str, more: &str| {
        server.lines(&format!("SELECT {columns} WHERE signature = '{signature}' {more}")).await
    };
    let word =
        |case: &Value, key: &str| case[key].as_str().map_or(case[key].to_string(), str::to_owned);

    // Moonshot is not built in.
    for case in expected("kryptogo-vixen.json").iter().filter(|case| case["protocol"] != "moonshot")
    {
        // This is the first leg of a route, on a DEX that is not built in either.
        let (columns, more) = match case["protocol"] == "jupiter" {
            true => (
                "args->>'input_amount' AS a, args->>'output_amount' AS b FROM events",
                "AND event_index = 0".into(),
            ),
            false => (
                "amount_in, amount_out FROM swaps",
                format!(
                    "AND array_to_string(path, ',') = '{}'",
                    word(case, "ix_path").trim_matches(['[', ']'])
                ),
            ),
        };
        assert_eq!(
            of(columns, &word(case, "signature"), &more).await,
            [word(case, "amount_in") + " " + &word(case, "amount_out")],
            "{case}"
        );
    }

    let mut legs = 0;
    for path in json_files(&data.join("expected/jupiter-official")) {
        let signature =
            path.file_name().unwrap().to_str().unwrap().split('.').next().unwrap().to_owned();
        let rows = server
            .rows(&format!(
                "SELECT * FROM swaps WHERE signature = '{signature}' AND router LIKE 'JUP6%'"
            ))
            .await;
        let built_in = server.lines(&format!("SELECT program_id || '.' FROM instructions WHERE signature = '{signature}' AND protocol IS NOT NULL")).await;
        for leg in
            read(&path)["parsedEvents"].as_array().into_iter().flatten().map(|event| &event["data"])
        {
            let amm = crate::support::script::line(&json!({"amm": word(leg, "amm") + "."}));
            if built_in.contains(&amm) {
                let theirs = ["amm", "inputMint", "inputAmount", "outputMint", "outputAmount"]
                    .map(|key| word(leg, key));
                // That project rounds a Token-2022 fee down. The transfer is of 6,559,652,940, and the
                // pool's event and the account's balance both show a fee of 131,193,059.
                let theirs = theirs.map(|word| word.replace("6428459882", "6428459881"));
                let ours = |row: &Value| {
                    ["program_id", "mint_in", "amount_in", "mint_out", "amount_out"]
                        .map(|key| word(row, key))
                };
                assert_eq!(
                    rows.iter().filter(|row| ours(row) == theirs).count(),
                    1,
                    "{signature}: {leg}"
                );
                legs += 1;
            }
        }
    }
    assert_eq!(legs, 15);

    for case in expected("solana-streamer.json") {
        let signature = word(&case, "signature");
        let sql = format!(
            "SELECT i.args AS call, e.args AS event FROM instructions i JOIN events e USING (slot, tx_index, ordinal)
             WHERE i.signature = '{signature}' AND i.name IN ('buy', 'sell')"
        );
        let [row] = &server.rows(&sql).await[..] else { panic!("{signature}") };
        let [call, event] =
            ["call", "event"].map(|key| serde_json::from_str::<Value>(&word(row, key)).unwrap());
        for pair in case["values"].as_array().unwrap() {
            let (key, value) = (pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
            let found =
                [&event, &call, &call["accounts"]].into_iter().find(|args| args.get(key).is_some());
            match (key, found) {
                // That project's own additions, and a buy's argument that only a sell has.
                ("is_bot" | "is_dev_create_token_trade" | "min_sol_output", None) => {}
                // It gives two values here. This is the token program, which is the account before it.
                ("creator_vault", _) if value.starts_with("Tokenkeg") => {}
                _ => assert_eq!(
                    found.map(|args| word(args, key)).as_deref(),
                    Some(value),
                    "{key} of {signature}"
                ),
            }
        }
    }

    // Its SOL is not the trade's but the wallet's whole change, with the network's fee, tips and rent.
    for case in expected("chainbuff.json") {
        let (signature, is_buy) = (word(&case, "signature"), case["from_decimals"] == 9);
        let [sol, tokens] = if is_buy { ["from", "to"] } else { ["to", "from"] }
            .map(|side| word(&case, &format!("{side}_amount")));
        let mint = word(&case, "mint");
        let swap = server
            .rows(&format!(
                "SELECT * FROM swaps WHERE signature = '{signature}' AND base_mint = '{mint}'"
            ))
            .await
            .remove(0);
        let ours =
            ["program_id", "fee_payer", "side", "base_amount", "base_decimals", "quote_mint"]
                .map(|key| word(&swap, key));
        assert_eq!(
            ours,
            [
                &*word(&case, "program_id"),
                &word(&case, "who"),
                if is_buy { "buy" } else { "sell" },
                &tokens,
                "6",
                SOL
            ]
        );
        let wallet = "abs(post - pre) FROM balances JOIN transactions USING (slot, tx_index)";
        assert_eq!(of(wallet, &signature, "AND account = fee_payer").await, [sol]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_published_idls_compile_and_agree_with_what_is_built_in() {
    let Some(data) = data() else { return };
    let (own, theirs) = (Folder::new(), Folder::new());
    let own = serve(&own, &data.join("blocks"), 5, "").await;
    let theirs =
        serve(&theirs, &data.join("blocks"), 5, &format!("idls: '{}'", data.join("idl").display()))
            .await;
    let idls = theirs.get("/status").await["idls"].take();
    let unused: Vec<_> = idls
        .as_array()
        .unwrap()
        .iter()
        .filter(|idl| idl["error"].is_string())
        .map(|idl| &idl["file"])
        .collect();
    assert_eq!(
        unused,
        ["idl/anchor-legacy/raydium_amm_v4.json"],
        "it alone has no address and no namesake"
    );

    fn leaves(value: &Value, found: &mut Vec<String>) {
        match value {
            Value::Object(members) => members.values().for_each(|member| leaves(member, found)),
            Value::Array(items) => items.iter().for_each(|item| leaves(item, found)),
            leaf => found.push(leaf.to_string()),
        }
    }
    for (table, key) in [("instructions", "ordinal"), ("events", "ordinal, name, event_index")] {
        let sql = format!(
            "SELECT protocol, name, args FROM {table} WHERE protocol IS NOT NULL AND name IS NOT NULL"
        );
        let known =
            own.rows(&format!("SELECT DISTINCT protocol || name AS key FROM ({sql})")).await;
        let known: Vec<_> =
            known.iter().map(|row| row["key"].to_string().replace('"', "'")).collect();
        // The other programs' IDLs have their own names for instructions.
        let filter = match table {
            "events" => format!("protocol || name IN ({})", known.join(", ")),
            _ => "protocol NOT IN ('system', 'memo', 'associated_token', 'address_lookup_table', 'pump_fees', 'order_engine')".into(),
        };
        let sql = format!("{sql} AND {filter} ORDER BY slot, tx_index, {key}");
        let (own, theirs) = (own.rows(&sql).await, theirs.rows(&sql).await);
        assert!(
            own.len() == theirs.len() && own.len() > 500,
            "{table}: {} and {}",
            own.len(),
            theirs.len()
        );
        for (own, theirs) in own.iter().zip(&theirs) {
            let [mut ours, mut all] = [Vec::new(), Vec::new()];
            for (row, found) in [(own, &mut ours), (theirs, &mut all)] {
                row["args"]
                    .as_str()
                    .into_iter()
                    .for_each(|args| leaves(&serde_json::from_str(args).unwrap(), found));
            }
            let is_extension = own["name"] == "get_account_data_size";
            assert!(
                own["name"] == theirs["name"]
                    && (is_extension || ours.iter().all(|value| all.contains(value))),
                "{own}\n{theirs}"
            );
        }
    }
    let routes =
        "SELECT DISTINCT decoded FROM instructions WHERE protocol = 'jupiter_v6' AND success";
    assert_eq!(theirs.lines(routes).await, ["whole"]);
}
