-- SOL against USDC and USDT in each second, weighted by volume and without dust.
SELECT block_time AS time, 1000 * CAST(sum(quote_amount) AS DOUBLE) / CAST(sum(base_amount) AS DOUBLE) AS price
FROM swaps
WHERE base_mint = 'So11111111111111111111111111111111111111112' AND base_amount >= 1000000
  AND quote_mint IN ('EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v', 'Es9vMFrzaCERmJfrF4H2FYD4KCoNkY11McCe8BenwNYB')
  AND quote_amount >= 1000 AND block_time IS NOT NULL
GROUP BY block_time
