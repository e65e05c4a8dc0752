# slotflow run configs/slotflow.yaml
#
# ${NAME} reads the environment. Paths are relative to this file. What is commented out shows the
# default or an example.

# port: 3000              # HTTP and WebSocket share it
# bind: 127.0.0.1         # 0.0.0.0 to accept other machines
# workers: 2              # threads that build tables; default: the number of cores

sources:                  # all run at once, and the first copy of anything wins
  main:
    url: ${GEYSER_URL}    # https://host[:port] or http://host[:port]
    x_token: ${GEYSER_TOKEN}  # or x_access_token, whichever the provider asks for
  # spare:
  #   url: https://other.example
  #   standby: true       # connects only while the others are down or stalled
  # archive:
  #   rpc: https://rpc.example  # fills gaps, and follows the tip when no Geyser source does
  #   start: 7d           # backfill from this slot, or this far back; `end` is a last slot
  #   requests_per_second: 50
  #   concurrency: 8
  #   wait_for_backfill: true   # /health is not ready until it has caught up
  #   token_lookups: true       # asks for tokens' supply and names, at most every 2 seconds
  # disk:
  #   files: ./blocks     # getBlock answers or .geyser captures, read as finalized

# filter:                 # ask providers for less; this applies to every source
#   programs: [pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA]
#   accounts: []
#   successful_only: true

store:                    # `store: none` only relays
  path: ./slotflow-data   # the journal, and the Parquet files unless there is ClickHouse
  # clickhouse:
  #   url: http://127.0.0.1:8123
  #   database: solana
  #   user: default
  #   password: ${CLICKHOUSE_PASSWORD}
  # keep:                 # store less than subscribers get; transactions go whole
  #   programs: [pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA]
  #   accounts: []        # token owners and mints too
  #   votes: false
  # drop:
  #   tables: [logs]      # also programs and accounts
  # retention:            # by default nothing is deleted
  #   age: 30d
  #   size: 500GB
  # min_free: 1GiB        # writing stops below this, and resumes by itself

# idls: [./idl]           # Anchor or Codama files, or folders of them; read again when they change
# tokens: {BONK: DezXAZ8z7PnrnRJjz3wXBoRgixCa6xjnB7YaB1pPB263}

# views:                  # kept current through forks. Each is SQL, a .sql file, or false for a built-in one
#   fees: SELECT fee_payer, sum(fee) AS total FROM transactions GROUP BY fee_payer
# view_memory: 512MB      # for each view's windows and joins

# api_keys: ["${API_KEY}"]  # close all but /health to everyone else
# admin_key: ${ADMIN_KEY} # sent as `Authorization: Bearer`, it lifts the limits and allows changes
# rate_limit: true        # 200 cheap queries a minute for each client, and fewer costly ones
# trusted_proxies: [10.0.0.0/8]  # whose X-Forwarded-For is believed
# cache: true             # of the analytics API's answers
# exports: {expiry: 24h, max_total: 100GiB}  # see docs/exports.md
# redis: redis://127.0.0.1  # replicas share the cache and the rate limits there
