-- The owner comes first, so that a wallet's accounts are read together. An account that was closed or
-- handed over stays under its old owner and mint, with an amount of 0.
SELECT owner, mint, account, coalesce(last_value(amount ORDER BY slot, tx_index), CAST(0 AS BIGINT UNSIGNED)) AS amount,
  max(decimals) AS decimals, max(slot) AS slot, last_value(amount ORDER BY slot, tx_index) IS NOT NULL AS is_open
FROM (
  SELECT slot, tx_index, account, post_owner AS owner, post_mint AS mint, post_amount AS amount,
    post_decimals AS decimals
  FROM token_balances WHERE post_mint IS NOT NULL
  UNION ALL
  SELECT slot, tx_index, account, pre_owner, pre_mint, CAST(NULL AS BIGINT UNSIGNED), pre_decimals
  FROM token_balances
  WHERE pre_mint IS NOT NULL
    AND ((pre_mint IS DISTINCT FROM post_mint) OR (pre_owner IS DISTINCT FROM post_owner))
) GROUP BY owner, mint, account
