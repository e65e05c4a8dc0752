"""Predicts a transaction's compute units from its shape. Start `slotflow demo` first.

pip install pyarrow pandas scikit-learn && python train.py [HOST:PORT]
"""

import sys

from pyarrow import flight
from sklearn.ensemble import HistGradientBoostingRegressor

SQL = """SELECT compute_units, instruction_count, cardinality(accounts) AS accounts, fee
FROM transactions WHERE compute_units IS NOT NULL ORDER BY slot DESC, tx_index DESC LIMIT 1000000"""

client = flight.connect(f"grpc://{sys.argv[1] if sys.argv[1:] else 'localhost:3000'}")
frame = client.do_get(flight.Ticket(SQL)).read_pandas()
units = frame.pop("compute_units")

# The newest fifth is held out, since a random split would let the future into training.
held = len(frame) // 5
model = HistGradientBoostingRegressor().fit(frame[held:], units[held:])
score = model.score(frame[:held], units[:held])
print(f"{len(frame)} transactions. On the newest {held}, R squared is {score:.2f}")
