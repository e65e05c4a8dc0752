-- Each second of each pool. Dust counts in the volumes and sets no price.
-- `opened` and `closed` order the trades of different pools.
SELECT base_mint, time, quote_mint, pool,
  first_value(price ORDER BY place) FILTER (WHERE counts) AS open,
  max(price) FILTER (WHERE counts) AS high,
  min(price) FILTER (WHERE counts) AS low,
  last_value(price ORDER BY place) FILTER (WHERE counts) AS close,
  min(place) FILTER (WHERE counts) AS opened,
  max(place) FILTER (WHERE counts) AS closed,
  CAST(sum(base_amount) AS DOUBLE) / power(10.0, max(base_decimals)) AS volume,
  CAST(sum(quote_amount) AS DOUBLE) / power(10.0, max(quote_decimals)) AS quote_volume,
  count(*) AS trades
FROM (
  SELECT *, block_time AS time, CAST((slot * 50000 + tx_index) * 100 + swap_index AS BIGINT) AS place,
    CASE WHEN quote_mint = 'So11111111111111111111111111111111111111112' THEN quote_amount >= 1000000
      ELSE quote_amount >= 100000 END AS counts
  FROM swaps WHERE price IS NOT NULL AND block_time IS NOT NULL
) GROUP BY base_mint, time, quote_mint, pool
