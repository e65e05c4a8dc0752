//! Percentiles from counts in buckets whose bounds grow by a fixed factor.
//!
//! A block adds a few values to a group that has many, so those stay packed, as they are stored.

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use slotflow_chain::protobuf::{Fields, Writer};

use super::Bytes;

/// The middle of a bucket is then within 0.4% of all in it.
const GROWTH: f64 = 1.008;
/// Keeps the bucket of the least positive float above that of zero.
const OFFSET: i32 = 100_000;
/// Below the number of every bucket.
const FLOOR: i32 = -2 * OFFSET;
const MOST_LOOSE: usize = 4096;

/// The number of a bucket, which is in the order of its values, and how many it has.
type Bucket = (i32, u64);

/// How many values are in each bucket.
#[derive(Debug, Clone, Default)]
pub struct Sketch {
    /// In order, as varints: the step from the bucket before, and the count.
    packed: Bytes,
    /// More, in no order.
    loose: Vec<Bucket>,
}

/// Adds up many sketches of unsigned integers, with a counter for every bucket of those.
pub struct Histogram(Vec<u64>);

impl Sketch {
    pub(super) fn add(&mut self, value: f64) {
        self.extend([(bucket_of(value), 1)].into_iter());
    }

    /// Adds `times` copies of the other's values.
    pub fn merge(&mut self, other: &Self, times: u64) {
        self.extend(other.in_any_order().map(|(bucket, count)| (bucket, count * times)));
    }

    /// Between two values, it is interpolated, as by `percentile_cont`.
    pub fn percentile(&self, share: f64) -> Option<f64> {
        let buckets = self.in_order().collect_vec();
        let rank =
            share * buckets.iter().map(|(_, count)| count).sum::<u64>().checked_sub(1)? as f64;
        let value_at = |rank: f64| {
            let mut seen = 0;
            let (bucket, _) = buckets.iter().find(|(_, count)| {
                seen += *count;
                seen as f64 > rank
            })?;
            Some(f64::from(bucket.signum()) * GROWTH.powi(bucket.abs() - OFFSET))
        };
        let (below, above) = (value_at(rank.floor())?, value_at(rank.ceil())?);
        Some(below + (above - below) * rank.fract())
    }

    /// The memory that it points to.
    pub fn bytes(&self) -> usize {
        self.packed.len() + size_of_val(&self.loose[..])
    }

    /// Makes it as small as it can be.
    pub fn pack(&mut self) {
        *self = Self::of(self.in_order());
    }

    fn extend(&mut self, more: impl Iterator<Item = Bucket>) {
        self.loose.extend(more);
        if self.loose.len() > MOST_LOOSE {
            self.pack();
        }
    }

    fn unpack(&self) -> impl Iterator<Item = Bucket> {
        let (mut rest, mut bucket) = (Fields(&self.packed), FLOOR);
        std::iter::from_fn(move || {
            bucket += rest.varint().ok()? as i32;
            Some((bucket, rest.varint().ok()?))
        })
    }

    fn in_any_order(&self) -> impl Iterator<Item = Bucket> {
        self.unpack().chain(self.loose.iter().copied())
    }

    fn in_order(&self) -> impl Iterator<Item = Bucket> {
        let loose = self.loose.iter().copied().sorted_unstable_by_key(|(bucket, _)| *bucket);
        let both = self.unpack().merge_by(loose, |a, b| a.0 <= b.0);
        both.coalesce(|a, b| if a.0 == b.0 { Ok((a.0, a.1 + b.1)) } else { Err((a, b)) })
    }

    fn of(in_order: impl Iterator<Item = Bucket>) -> Self {
        let mut packed = Writer(Vec::with_capacity(1024));
        in_order.fold(FLOOR, |before, (bucket, count)| {
            packed.varint((bucket - before) as u64);
            packed.varint(count);
            bucket
        });
        Self { packed: packed.0.into(), loose: Vec::new() }
    }
}

impl Serialize for Sketch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&Self::of(self.in_order()).packed)
    }
}

impl<'de> Deserialize<'de> for Sketch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { packed: <&[u8]>::deserialize(deserializer)?.into(), loose: Vec::new() })
    }
}

impl Histogram {
    /// One sketch of the values of all these.
    pub fn sum<'s>(&mut self, sketches: impl Iterator<Item = &'s Sketch>) -> Sketch {
        let (mut zeros, mut filled) = (0, (usize::MAX, 0));
        let mut add = |(bucket, count): Bucket| match usize::try_from(bucket - OFFSET) {
            Ok(place) => {
                self.0[place] += count;
                filled = (filled.0.min(place), filled.1.max(place + 1));
            }
            Err(_) => zeros += count,
        };
        sketches.for_each(|sketch| sketch.in_any_order().for_each(&mut add));
        let take = |place: usize| (place as i32 + OFFSET, std::mem::take(&mut self.0[place]));
        let all = [(0, zeros)].into_iter().chain((filled.0..filled.1).map(take));
        Sketch::of(all.filter(|(_, count)| *count > 0))
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self(vec![0; (bucket_of(u64::MAX as f64) - OFFSET + 1) as usize])
    }
}

fn bucket_of(value: f64) -> i32 {
    let step = (value.abs().min(f64::MAX).ln() / GROWTH.ln()).round() as i32;
    if value == 0.0 { 0 } else { (step + OFFSET) * 1f64.copysign(value) as i32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_sketches_add_up_to_the_percentiles_of_their_values() {
        let values =
            [0, 0, 1, u64::MAX].into_iter().chain((0..20_000).map(|n| n * n)).collect_vec();
        let stored = |values: &[u64]| {
            let mut sketch = Sketch::default();
            values.iter().for_each(|&value| sketch.add(value as f64));
            bincode::deserialize(&bincode::serialize(&sketch).unwrap()).unwrap()
        };
        let (parts, mut histogram) =
            (values.chunks(7000).map(stored).collect_vec(), Histogram::default());
        histogram.sum(parts[..1].iter());
        let (all, values) = (histogram.sum(parts.iter()), values.iter().sorted().collect_vec());
        for rank in [0, 2, 3, 10_000, 19_000, values.len() - 1] {
            let found = all.percentile(rank as f64 / (values.len() - 1) as f64).unwrap();
            let exact = *values[rank] as f64;
            assert!((found - exact).abs() <= 0.004 * exact + 1e-9, "{found} for {exact}");
        }
    }
}
