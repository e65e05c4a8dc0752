SELECT account, last_value(post ORDER BY slot, tx_index) AS lamports, max(slot) AS slot
FROM balances GROUP BY account
