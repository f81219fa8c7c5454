//! Experts that are tensors of their own. A layout's `_ep` can spread only those in a stack.

use indexmap::IndexMap;

use super::description::{Entry, Model};
use crate::inspect::matches;
use crate::{Route, Split};

impl Model {
    /// Puts each set of numbered experts' matrices in a stack, whose name has `*` for their numbers.
    /// A stack's matrices are stepped just as they would be apart.
    pub fn with_stacked_experts(&self, expert_keys: &[String]) -> Self {
        let mut alike: IndexMap<_, Vec<&Entry>> = IndexMap::new();
        for entry in &self.tensors {
            let common = without_number(&entry.name, expert_keys);
            let name = common.filter(|_| entry.shape.len() == 2 && entry.route != Route::AdamW);
            let own = name.is_none().then_some(&entry.name);
            let key = (name, own, &entry.shape, entry.dtype.name(), &entry.route);
            alike.entry(key).or_default().push(entry);
        }
        // Experts that differ in shape would give two stacks one name.
        let sets = itertools::Itertools::counts(alike.keys().filter_map(|key| key.0.as_ref()));
        let stack = |(name, experts): (&Option<String>, &Vec<&Entry>)| {
            let name = name.as_ref().filter(|name| sets[name] == 1 && experts.len() > 1)?.clone();
            let split = Split { stack: true, ..experts[0].route.split()? };
            let route = split.to_string().parse().ok()?;
            let shape = [&[experts.len()], &experts[0].shape[..]].concat();
            Some(vec![Entry { name, shape, route, ..experts[0].clone() }])
        };
        let tensors = alike.iter().flat_map(|(key, entries)| {
            stack((&key.0, entries)).unwrap_or_else(|| entries.iter().copied().cloned().collect())
        });
        Self { tensors: tensors.collect() }
    }
}

/// The name with `*` for the expert's number, which is the first after an expert key: `3`,
/// `expert_3` or `weight3`. `None` if it has no such number.
fn without_number(name: &str, expert_keys: &[String]) -> Option<String> {
    let mut parts: Vec<String> = name.split('.').map(String::from).collect();
    let stem = |part: &str| part.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned();
    let is_number = |at: &usize| {
        let (stem, before) = (stem(&parts[*at]), parts[..*at].join("."));
        ["", "expert_", "weight"].contains(&&*stem)
            && stem != parts[*at]
            && expert_keys.iter().any(|key| matches(key, &before))
    };
    let at = (1..parts.len()).find(is_number)?;
    parts[at] = stem(&parts[at]) + "*";
    Some(parts.join("."))
}

#[cfg(test)]
#[rstest::rstest]
#[case("layers.2.experts.#.up_proj.weight", "layers.2.experts.*.up_proj.weight")]
#[case("block.2.experts.expert_#.wi.weight", "block.2.experts.expert_*.wi.weight")]
#[case("experts.local_experts.#.linear_fc1.weight", "experts.local_experts.*.linear_fc1.weight")]
#[case("experts.linear_fc1.weight#", "experts.linear_fc1.weight*")]
fn numbered_experts_become_one_stack(#[case] name: &str, #[case] stacked: &str) {
    let expert = |index: usize| Entry::new(name.replace('#', &index.to_string()), &[6, 4]);
    let others = Model::of(&[("layers.0.up.weight", &[6, 4]), ("layers.1.up.weight", &[6, 4])]);
    let mut model = Model { tensors: (0..3).map(expert).chain(others.tensors.clone()).collect() };
    let keys = ["experts".into()];
    let found = model.with_stacked_experts(&keys).tensors;
    let Entry { name, shape, route, .. } = &found[0];
    assert_eq!((&**name, &**shape, route), (stacked, &[3, 6, 4][..], &Route::Stack));
    assert_eq!(found[1..], others.tensors);

    model.tensors[2].shape[0] = 8;
    assert_eq!(model.with_stacked_experts(&keys), model);
}
