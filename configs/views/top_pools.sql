-- The first 100 for each quote, over the last hour. The hour moves in steps of five minutes.
SELECT * FROM (
  SELECT *, row_number() OVER (PARTITION BY quote_mint ORDER BY quote_amount DESC, pool, base_mint) AS rank
  FROM (
    SELECT quote_mint, pool, base_mint, count(*) AS trades, sum(quote_amount) AS quote_amount
    FROM swaps
    WHERE price IS NOT NULL AND date_bin(INTERVAL '5 minutes', block_time) > now() - INTERVAL '1 hour'
    GROUP BY quote_mint, pool, base_mint
  )
) WHERE rank <= 100
