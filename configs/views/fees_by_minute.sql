-- The priority fee is what was paid above 5,000 lamports for each signature.
SELECT minute, count(*) AS transactions, sum(fee) AS fees, sum(priority) AS priority_fees,
  approx_percentile_cont(priority, 0.5) AS priority_p50,
  approx_percentile_cont(priority, 0.75) AS priority_p75,
  approx_percentile_cont(priority, 0.9) AS priority_p90,
  approx_percentile_cont(priority, 0.99) AS priority_p99
FROM (
  SELECT date_trunc('minute', block_time) AS minute, fee,
    greatest(TRY_CAST(fee AS BIGINT) - 5000 * required_signatures, 0) AS priority
  FROM transactions WHERE NOT is_vote AND malformed IS NULL
) GROUP BY minute
