-- The same balances as in `latest_token_balances`, so that a mint's are read together.
SELECT mint, owner, account, last_value(amount ORDER BY slot, tx_index) AS amount,
  max(decimals) AS decimals, max(slot) AS slot
FROM (
  SELECT slot, tx_index, account, post_owner AS owner, post_mint AS mint, post_amount AS amount,
    post_decimals AS decimals
  FROM token_balances WHERE post_mint IS NOT NULL
  UNION ALL
  SELECT slot, tx_index, account, pre_owner, pre_mint, CAST(0 AS BIGINT UNSIGNED), pre_decimals
  FROM token_balances
  WHERE pre_mint IS NOT NULL
    AND ((pre_mint IS DISTINCT FROM post_mint) OR (pre_owner IS DISTINCT FROM post_owner))
) GROUP BY mint, owner, account
