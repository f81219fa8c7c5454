//! The name of an entry in a rank's file, such as `momentum/layers.0.wq[64:128,0:256]`, or for a run
//! of the flattened tensor, `weight/norm[flat 12:20]`.

use std::fmt;
use std::ops::Range;

use super::WEIGHT;
use crate::{Block, rule};

#[derive(Debug, PartialEq)]
pub(super) struct Key<'a> {
    pub part: &'a str,
    pub name: &'a str,
    pub block: Block,
}

impl<'a> Key<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (part, rest) = text.split_once('/')?;
        let (name, ranges) = rest.strip_suffix(']')?.rsplit_once('[')?;
        let range = |text: &str| {
            let (start, end) = text.split_once(':')?;
            Some(start.parse().ok()?..end.parse().ok()?)
                .filter(|it: &Range<usize>| it.start <= it.end)
        };
        let block = match ranges.strip_prefix("flat ") {
            Some(run) => range(run)
                .map(|elements: Range<usize>| Block::Flat { padded_len: elements.len(), elements }),
            None => ranges.split_terminator(',').map(range).collect::<Option<_>>().map(Block::Box),
        };
        let is_known = part == WEIGHT || rule::buffer_names().contains(&part);
        is_known.then_some(Self { part, name, block: block? })
    }

    /// That of the entry. Padding is not stored.
    pub fn shape(&self) -> Vec<usize> {
        let Block::Flat { elements, .. } = &self.block else { return self.block.shape() };
        vec![elements.len()]
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, ranges) = match &self.block {
            Block::Box(ranges) => ("", ranges.as_slice()),
            Block::Flat { elements, .. } => ("flat ", std::slice::from_ref(elements)),
        };
        let ranges: Vec<String> =
            ranges.iter().map(|range| format!("{}:{}", range.start, range.end)).collect();
        write!(f, "{}/{}[{kind}{}]", self.part, self.name, ranges.join(","))
    }
}

#[test]
fn any_name_survives() {
    for text in ["weight/a/b[0][3:4,0:9]", "master/é ][]", "variance/[flat 12:20]"] {
        assert_eq!(Key::parse(text).unwrap().to_string(), text);
    }
    assert_eq!(["weight/a", "bias/a[0:1]", "weight/a[0:-1]"].map(Key::parse), [None, None, None]);
}

#[test]
fn a_range_that_ends_before_it_starts_is_refused() {
    assert_eq!(["weight/[flat 10000:0]", "weight/a[0:2,5:3]"].map(Key::parse), [None, None]);
}

#[cfg(test)]
mod fuzz {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NUMBER: &str = "([0-9]{1,2}|[-+ ]?[0-9]{0,21}|18446744073709551615)";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_written_key_is_read_back(name in ".*|[]\\[/:,flat 0]*", sizes: Vec<(u16, u16)>) {
            let range = |&(start, len): &(u16, u16)| start.into()..usize::from(start) + usize::from(len);
            let key = Key { part: WEIGHT, name: &name, block: Block::Box(sizes.iter().map(range).collect()) };
            let text = key.to_string();
            prop_assert_eq!(Key::parse(&text), Some(key));
        }

        #[test]
        fn a_key_that_fits_lies_inside_its_tensor(
            text in proptest::string::string_regex(&format!(
                r"(weight|momentum|.?)/.?\[(flat )?({NUMBER}:{NUMBER},?){{0,2}}\]"
            )).unwrap(),
            shape in proptest::collection::vec(0..100usize, 0..3),
        ) {
            if let Some(key) = Key::parse(&text).filter(|key| key.block.fits(&shape)) {
                let len = shape.iter().product();
                prop_assert_eq!(key.block.local(&shape, 0..len), 0..key.shape().iter().product());
                let whole = Block::Flat { elements: 0..len, padded_len: len };
                prop_assert_eq!(whole.may_meet(&key.block, &shape), key.block.len() > 0);
                let Block::Flat { elements, .. } = &key.block else { return Ok(()) };
                prop_assert!(elements.start <= len);
            }
        }
    }
}
