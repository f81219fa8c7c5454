//! Helpers for reading and checking the fields of a record.

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

/// An enum that is written in records as one of a few strings.
macro_rules! string_enum {
    ($name:ident { $($variant:ident = $word:literal),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Deserialize)]
        pub enum $name {
            $(#[serde(rename = $word)] $variant),+
        }

        impl $name {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }
    };
}
pub(super) use string_enum;

/// Reads a struct from a record. An error names the field at fault.
pub fn fields<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// For a field that its job gained after release 0.1. A record of that time may have a field of
/// its own by the same name, and must still open, so another form counts as absent.
pub fn if_understood<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    field: D,
) -> Result<Option<T>, D::Error> {
    Value::deserialize(field).map(|value| T::deserialize(value).ok())
}

pub fn ensure(holds: bool, otherwise: impl Into<String>) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
