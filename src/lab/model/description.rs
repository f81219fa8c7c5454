//! A model as names and shapes, with no values.

use itertools::Itertools;

use crate::inspect::{MAX_TENSORS, matches, require};
use crate::{DType, Error, Layout, Reason, Result, Route, Routing, Sharding};

/// One tensor of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub route: Route,
    /// Why it has that route.
    pub reason: &'static str,
    /// Whether a manifest gave the route, so that only an override changes it.
    pub is_declared: bool,
    /// The index of its parameter group.
    pub group: usize,
    /// Overrides the sharding that a layout would give it.
    pub sharding: Option<Sharding>,
}

impl Entry {
    /// An f32 tensor with the built-in route.
    pub fn new(name: impl Into<String>, shape: &[usize]) -> Self {
        let name = name.into();
        let (route, reason) = Routing::default().route(&name, shape);
        let (shape, dtype) = (shape.into(), DType::F32);
        Self { name, shape, dtype, route, reason, is_declared: false, group: 0, sharding: None }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The name with `*` for each number, so that a tensor has the same one in every layer.
    pub fn pattern(&self) -> String {
        let parts =
            self.name.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part });
        parts.collect::<Vec<_>>().join(".")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub tensors: Vec<Entry>,
}

/// Where a layout puts one tensor.
#[derive(Clone, Debug)]
pub struct TensorPlace {
    pub stage: usize,
    pub sharding: Sharding,
}

impl Model {
    pub fn of(shapes: &[(&str, &[usize])]) -> Self {
        Self { tensors: shapes.iter().map(|&(name, shape)| Entry::new(name, shape)).collect() }
    }

    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(Entry::elements).sum()
    }

    /// Routes and checks every tensor. An override that matches nothing is an error.
    pub fn routed(mut self, routing: &Routing) -> Result<Self> {
        check_count(self.tensors.len())?;
        for (pattern, _) in &routing.overrides {
            if !self.tensors.iter().any(|entry| matches(pattern, &entry.name)) {
                return Err(Error::option("route", format!("'{pattern}' matches no tensor")));
            }
        }
        for entry in &mut self.tensors {
            let (route, reason) = routing.decide(&entry.name, &entry.shape, None);
            if !entry.is_declared || reason == Reason::Override {
                (entry.route, entry.reason) = (route, reason.text());
            }
            entry.route.check(&entry.name, &entry.shape)?;
        }
        Ok(self)
    }

    fn map(&self, change: impl Fn(Entry) -> Entry) -> Self {
        Self { tensors: self.tensors.iter().cloned().map(change).collect() }
    }

    pub fn with_type(&self, dtype: DType) -> Self {
        self.map(|entry| Entry { dtype, ..entry })
    }

    /// The model without its sharding overrides.
    pub fn unsharded(&self) -> Self {
        self.map(|entry| Entry { sharding: None, ..entry })
    }

    pub fn has_stacks(&self) -> bool {
        self.tensors.iter().any(|entry| entry.route.is_stack() && entry.shape.len() > 2)
    }

    pub fn place(&self, layout: &Layout) -> Result<Vec<TensorPlace>> {
        let names: Vec<&str> = self.tensors.iter().map(|entry| entry.name.as_str()).collect();
        let place = |(entry, stage): (&Entry, usize)| {
            let by_layout = || layout.sharding(&entry.name, &entry.shape, &entry.route);
            Ok(TensorPlace { stage, sharding: entry.sharding.clone().map_or_else(by_layout, Ok)? })
        };
        self.tensors.iter().zip(layout.assign_stages(&names)).map(place).collect()
    }

    /// Refuses a layout under which a stage would be too large to plan.
    pub fn check_layout(&self, layout: &Layout) -> Result<()> {
        let placed = self.place(layout)?;
        let stages = self.tensors.iter().zip(&placed).into_group_map_by(|(_, place)| place.stage);
        stages.into_values().try_for_each(|own| {
            Sharding::check_shards(
                own.into_iter().map(|(entry, place)| {
                    (&*entry.name, &*entry.shape, &entry.route, &place.sharding)
                }),
            )
        })
    }
}

pub(super) fn check_count(tensors: usize) -> Result<()> {
    require("model", tensors, tensors <= MAX_TENSORS, "of at most 2^20 tensors")
}
