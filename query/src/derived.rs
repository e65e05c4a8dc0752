//! `tokens`, `pools` and `decode_coverage`, which are queries over the stored tables.
//!
//! What was created in history has its slot and creator. What was only seen there is a second part
//! of the union, with nulls for those, so a query for what is new never reads it.

use slotflow_chain::Keep;
use slotflow_chain::tables::Table;

/// The name by which `tokens` reads the [directory](crate::Directory). Users cannot.
pub(crate) const DIRECTORY: &str = "token_directory";

const COVERAGE: &str = "
    SELECT CAST(program_id AS TEXT) AS program_id, max(protocol) AS protocol, count(*) AS instructions,
      count(*) FILTER (WHERE name IS NULL) AS undecoded,
      count(*) FILTER (WHERE decoded = 'partial') AS partial,
      count(*) FILTER (WHERE decoded IN ('longer', 'shorter', 'invalid')) AS flagged
    FROM instructions GROUP BY instructions.program_id";

/// The name and the query of each.
pub(crate) fn all(keep: &Keep) -> [(&'static str, String); 3] {
    [("tokens", tokens(keep)), ("pools", pools(keep)), ("decode_coverage", COVERAGE.into())]
}

/// The condition that the row `a` is later on the chain than `b`.
fn is_later(a: &str, b: &str) -> String {
    format!("({a}.slot > {b}.slot OR ({a}.slot = {b}.slot AND {a}.tx_index > {b}.tx_index))")
}

fn tokens(keep: &Keep) -> String {
    let seen = if keep.has(Table::TokenBalances) {
        "UNION ALL SELECT post_mint, max(post_decimals) FROM token_balances GROUP BY post_mint"
    } else {
        ""
    };
    let latest = |column: &str| {
        format!(
            "last_value(r.{column} ORDER BY r.slot, r.tx_index) FILTER (WHERE r.{column} IS NOT NULL) AS {column}"
        )
    };
    let (latest, is_later) =
        (["name", "symbol", "uri"].map(latest).join(", "), is_later("later", "own"));
    // A mint can be closed and made again. An update may list only the account of the metadata.
    format!(
        "WITH created AS (
           SELECT slot, block_time, signature, mint, creator, launchpad, token_program, decimals, name, symbol, uri
           FROM token_changes own WHERE is_new AND NOT EXISTS (
             SELECT 1 FROM token_changes later WHERE later.is_new AND later.mint = own.mint AND {is_later})
         ), mentioned AS (
           SELECT mint, max(decimals) AS decimals FROM (
             SELECT mint, decimals FROM token_changes WHERE NOT is_new
             UNION ALL SELECT mint, decimals FROM {DIRECTORY} WHERE listed_as IS NOT NULL {seen}
           ) WHERE mint IS NOT NULL GROUP BY mint
         ), known AS (
           SELECT * FROM created
           UNION ALL SELECT NULL, NULL, NULL, mint, NULL, NULL, NULL, decimals, NULL, NULL, NULL
           FROM mentioned m WHERE NOT EXISTS (SELECT 1 FROM token_changes c WHERE c.is_new AND c.mint = m.mint)
         ), renamed AS (
           SELECT coalesce(r.mint, named.mint) AS mint, {latest}
           FROM token_changes r LEFT JOIN token_changes named
             ON r.metadata = named.metadata AND r.mint IS NULL AND named.mint IS NOT NULL
           WHERE NOT r.is_new GROUP BY 1
         )
         SELECT known.slot, known.block_time, known.signature, known.mint, known.creator, known.launchpad,
           known.token_program, coalesce(known.decimals, d.decimals) AS decimals,
           coalesce(renamed.name, known.name, d.name) AS name,
           coalesce(d.listed_as, renamed.symbol, known.symbol, d.symbol) AS symbol,
           coalesce(renamed.uri, known.uri, d.uri) AS uri,
           d.listed_as IS NOT NULL AS is_listed, d.supply, d.supply_slot
         FROM known LEFT JOIN renamed ON renamed.mint = known.mint LEFT JOIN {DIRECTORY} d ON d.mint = known.mint"
    )
}

fn pools(keep: &Keep) -> String {
    let is_later = is_later("later", "own");
    let traded = if keep.has(Table::Swaps) {
        "UNION ALL SELECT NULL, NULL, NULL, pool, program_id, protocol, NULL, base_mint, quote_mint FROM (
           SELECT pool, max(CAST(program_id AS TEXT)) AS program_id, max(protocol) AS protocol,
             max(base_mint) AS base_mint, max(quote_mint) AS quote_mint
           FROM swaps WHERE pool IS NOT NULL GROUP BY pool
         ) traded WHERE NOT EXISTS (SELECT 1 FROM pool_creations c WHERE c.pool = traded.pool)"
    } else {
        ""
    };
    format!(
        "SELECT slot, block_time, signature, pool, CAST(program_id AS TEXT) AS program_id, protocol, creator, base_mint, quote_mint
         FROM pool_creations own WHERE NOT EXISTS (
           SELECT 1 FROM pool_creations later WHERE later.pool = own.pool AND {is_later})
         {traded}"
    )
}
