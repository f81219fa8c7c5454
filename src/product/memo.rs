//! Values that are worked out once, since a model's ranks repeat a few shapes.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;

use crate::util::lock;

pub(super) struct Memo<Key, Value>(Mutex<HashMap<Key, Value>>);

impl<Key, Value> Default for Memo<Key, Value> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Key: Eq + Hash, Value: Clone> Memo<Key, Value> {
    /// The lock is not held while a value is made, as ranks are lowered side by side.
    pub fn get(&self, key: Key, make: impl FnOnce() -> Value) -> Value {
        let known = lock(&self.0).get(&key).cloned();
        known.unwrap_or_else(|| {
            let value = make();
            lock(&self.0).entry(key).or_insert(value).clone()
        })
    }
}
