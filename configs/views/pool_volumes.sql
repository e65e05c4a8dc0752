SELECT pool, base_mint, quote_mint, count(*) AS trades, sum(base_amount) AS base_amount,
  sum(quote_amount) AS quote_amount, max(slot) AS slot
FROM swaps WHERE price IS NOT NULL GROUP BY pool, base_mint, quote_mint
