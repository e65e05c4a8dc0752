//! Rows reduced to groups, whose states can be merged in any order and turned back into rows.
//!
//! A group is two strings of bytes, its key and its state. Every stateful part of a view is made of
//! them: an aggregate, a top-k, and plain rows, which are groups that count their copies.

mod accumulator;
mod codec;
mod sketch;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::take_arrays;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use bincode::Options;
use foldhash::HashMap;

pub use self::accumulator::{Accumulator, Function, Kind};
pub use self::codec::{Codec, Row};
pub use self::sketch::{Histogram, Sketch};

/// A key or a state.
pub type Bytes = Arc<[u8]>;
/// One accumulator for each function.
pub type State = Vec<Accumulator>;

/// What rows a group stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// One: its key, and the result of each function.
    Single,
    /// Its key, in as many [copies](Reducer::copies) as its one function has counted.
    Repeated,
    /// Those that its one function has kept, each after the key and before its rank.
    Ranked,
}

/// Takes rows that begin with a key, and go on with the columns that its functions name.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Reducer {
    pub key: Codec,
    pub functions: Vec<Function>,
    pub form: Form,
}

impl Reducer {
    /// Each distinct key of the rows, with its state.
    pub fn reduce(&self, rows: &RecordBatch) -> Result<Vec<(Bytes, State)>, ArrowError> {
        let keys = self.key.encode(rows.columns())?;
        let (mut numbers, mut groups) = (HashMap::<&[u8], usize>::default(), Vec::new());
        let number = |row| {
            *numbers.entry(keys.row(row)).or_insert_with(|| {
                groups.push((keys.row(row).into(), self.empty()));
                groups.len() - 1
            })
        };
        let numbers: Vec<usize> = (0..rows.num_rows()).map(number).collect();
        self.accumulate(rows, &numbers, groups)
    }

    /// Each row as a group of its own, which can be taken back.
    pub fn reduce_each(&self, rows: &RecordBatch) -> Result<Vec<(Bytes, State)>, ArrowError> {
        let (keys, numbers) =
            (self.key.encode(rows.columns())?, Vec::from_iter(0..rows.num_rows()));
        let groups = numbers.iter().map(|&row| (keys.row(row).into(), self.empty())).collect();
        self.accumulate(rows, &numbers, groups)
    }

    fn accumulate(
        &self,
        rows: &RecordBatch,
        numbers: &[usize],
        mut groups: Vec<(Bytes, State)>,
    ) -> Result<Vec<(Bytes, State)>, ArrowError> {
        for (position, function) in self.functions.iter().enumerate() {
            function.accumulate(rows, numbers, &mut groups, position)?;
        }
        Ok(groups)
    }

    /// The same for rows that have one more column before all others, as part of the key.
    pub fn with_first_key(&self, kind: DataType) -> Result<Self, ArrowError> {
        let key = [&[(kind, Default::default())], self.key.columns()].concat();
        let moved = |function: &Function| Function {
            arguments: function.arguments.start + 1..function.arguments.end + 1,
            filter: function.filter.map(|column| column + 1),
            ..function.clone()
        };
        Ok(Self {
            key: Codec::new(key)?,
            functions: self.functions.iter().map(moved).collect(),
            form: self.form,
        })
    }

    /// Text that differs for reducers which cannot read each other's groups.
    pub fn layout(&self) -> String {
        let columns = |codec: &Codec| {
            let each = codec.columns().iter().map(|(kind, order)| format!("{kind} {order}, "));
            each.collect::<String>()
        };
        let function = |function: &Function| match &function.kind {
            Kind::Least { codec, .. } | Kind::Distinct(codec) => format!("({})", columns(codec)),
            kind => format!("{kind:?}"),
        };
        columns(&self.key) + &self.functions.iter().map(function).collect::<String>()
    }

    /// The state of no rows.
    pub fn empty(&self) -> State {
        self.functions.iter().map(Function::empty).collect()
    }

    /// By the position of each distinct count, the state that adds one to it.
    pub fn distinct_ones(&self) -> BTreeMap<usize, Bytes> {
        let one = |position: usize| {
            let mut state = self.empty();
            let Accumulator::Distinct { elsewhere, .. } = &mut state[position] else { return None };
            *elsewhere = 1;
            Some((position, pack(&state)))
        };
        (0..self.functions.len()).filter_map(one).collect()
    }

    /// Whether it gives a row for no rows, as an aggregate without `GROUP BY` does.
    pub fn is_total(&self) -> bool {
        self.form == Form::Single && self.key.width() == 0
    }

    /// Adds `times` copies of `other`.
    pub fn merge(&self, state: &mut State, other: &State, times: u64) {
        for ((function, own), other) in self.functions.iter().zip(state).zip(other) {
            function.merge(own, other, times);
        }
    }

    /// How many times each of a group's rows is there.
    pub fn copies(&self, state: &[u8]) -> i64 {
        if self.form == Form::Repeated { unpack(state)[0].count() as i64 } else { 1 }
    }

    /// The rows of some groups, without their copies, and for each row the position of its group.
    pub fn rows<'g>(
        &self,
        groups: impl Iterator<Item = (&'g [u8], &'g [u8])>,
    ) -> Result<(Vec<ArrayRef>, UInt32Array), ArrowError> {
        let (keys, states): (Vec<_>, Vec<_>) =
            groups.map(|(key, state)| (key, unpack(state))).unzip();
        let mut columns = self.key.decode(keys)?;
        let positions = states.iter().zip(0..).flat_map(|(state, position)| {
            std::iter::repeat_n(
                position,
                if self.form == Form::Ranked { state[0].count() } else { 1 },
            )
        });
        let positions = UInt32Array::from_iter_values(positions);
        match (self.form, self.functions.first().map(|function| &function.kind)) {
            (Form::Single, _) => {
                for (position, function) in self.functions.iter().enumerate() {
                    columns.push(function.finish(states.iter().map(|state| &state[position]))?);
                }
            }
            (_, Some(Kind::Least { codec, .. })) => {
                columns = take_arrays(&columns, &positions, None)?;
                columns.extend(codec.decode(states.iter().flat_map(|state| state[0].kept()))?);
                let ranks = states.iter().flat_map(|state| 1..=state[0].count() as u64);
                columns.push(Arc::new(UInt64Array::from_iter_values(ranks)));
            }
            _ => {}
        }
        Ok((columns, positions))
    }
}

/// Takes out the values of the distinct counts, each with the position of its function.
pub fn take_values(state: &mut State) -> Vec<(usize, Row)> {
    let mut all = Vec::new();
    for (position, own) in state.iter_mut().enumerate() {
        if let Accumulator::Distinct { values, .. } = own {
            all.extend(std::mem::take(values).into_iter().map(|value| (position, value)));
        }
    }
    all
}

/// A state as bytes.
pub fn pack(state: &State) -> Bytes {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::default());
    BUFFER.with_borrow_mut(|bytes| {
        bytes.clear();
        bincode::options().serialize_into(&mut *bytes, state).expect("a vector takes every write");
        bytes[..].into()
    })
}

/// The state that [`pack`] was given.
pub fn unpack(bytes: &[u8]) -> State {
    bincode::options().deserialize(bytes).expect("the disk checks what it gives back")
}
