//! Numbers that are checked as they are read, so that no sum or ratio of them overflows.

use serde::Deserialize;
use serde_json::Number;

use super::parse::ensure;

fn whole(number: &Number, least: u64, most: u64) -> Result<u64, String> {
    let value = number.as_u64().filter(|value| (least..=most).contains(value));
    value.ok_or_else(|| format!("expected a whole number from {least} to {most}, found {number}"))
}

/// A whole number of bytes, up to the 2⁵³ that an `f64` holds exactly.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Number")]
pub struct Bytes(pub f64);

impl TryFrom<Number> for Bytes {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        Ok(Self(whole(&number, 0, 1 << 53)? as f64))
    }
}

/// How many there are of something that cannot be absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Number")]
pub struct Count(pub usize);

impl TryFrom<Number> for Count {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        Ok(Self(whole(&number, 1, u32::MAX.into())? as usize))
    }
}

/// A time, a rate, or a size with a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Amount(pub f64);

impl TryFrom<f64> for Amount {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        if value == 0.0 || (1e-12..=1e12).contains(&value) {
            Ok(Self(value.abs()))
        } else {
            Err(format!("expected 0 or a number from 1e-12 to 1e12, found {value:?}"))
        }
    }
}

/// How far one matrix is from another. It has no upper limit, since an iteration may blow up.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Distance(pub f64);

impl TryFrom<f64> for Distance {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        ensure(value >= 0.0, format!("expected 0 or more, found {value:?}"))?;
        Ok(Self(value.abs()))
    }
}

/// The 10th and 90th percentiles of a time.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "[Amount; 2]")]
pub struct Spread(pub [f64; 2]);

impl TryFrom<[Amount; 2]> for Spread {
    type Error = String;

    fn try_from([Amount(low), Amount(high)]: [Amount; 2]) -> Result<Self, String> {
        ensure(low <= high, format!("expected [low, high], found [{low}, {high}]"))?;
        Ok(Self([low, high]))
    }
}
