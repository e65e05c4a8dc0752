SELECT protocol, program_id, date_trunc('day', block_time) AS period, success, is_top_level, firsts,
  instruction_type,
  count(*) AS records, sum(account_count) AS accounts, min(slot) AS first_slot, max(slot) AS last_slot,
  sum(transaction_fee) AS fees, min(transaction_fee) AS min_fee, max(transaction_fee) AS max_fee,
  percentile_cont(CAST(transaction_fee AS DOUBLE), 0.5) FILTER (WHERE firsts > 0) AS median_fee,
  sum(transaction_compute_units) AS units,
  min(transaction_compute_units) AS min_units, max(transaction_compute_units) AS max_units,
  percentile_cont(CAST(transaction_compute_units AS DOUBLE), 0.5) FILTER (WHERE firsts > 0) AS median_units,
  min(transaction_error) AS error
FROM instructions WHERE instruction_type IS NOT NULL
GROUP BY 1, 2, 3, 4, 5, 6, 7
