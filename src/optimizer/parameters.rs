//! Checks the caller's parameters and gradients, and numbers the distinct tensors among them.

use std::collections::HashMap;

use super::Group;
use crate::error::require;
use crate::model::MAX_TENSORS;
use crate::plan::TensorSpec;
use crate::{Block, Device, Error, Options, Parameter, Reason, Result, Route, Tensor};

pub(super) type Gradient<'a> = Option<&'a Tensor>;

#[derive(Default)]
pub(super) struct ParameterTable {
    pub rank: usize,
    /// For each group.
    pub options: Vec<Options>,
    /// For each tensor. A weight with several names is one tensor, under the first.
    pub specs: Vec<TensorSpec>,
    pub weights: Vec<Tensor>,
    /// Which elements of the whole tensor the weight has, unless that is all or none.
    pub blocks: Vec<Option<Block>>,
    /// In rising order.
    pub groups: Vec<usize>,
    /// Why it has its route.
    pub reasons: Vec<Reason>,
    /// Each parameter's name and tensor.
    parameters: Vec<(String, usize)>,
    by_name: HashMap<String, usize>,
}

impl ParameterTable {
    pub fn new(groups: Vec<Group>, device: &Device, rank: usize, ranks: usize) -> Result<Self> {
        let count: usize = groups.iter().map(|group| group.parameters.len()).sum();
        require("parameters", count, count <= MAX_TENSORS, "at most 2^20 in number")?;
        let mut table = Self { rank, ..Self::default() };
        let mut by_address: HashMap<u64, Vec<usize>> = HashMap::new();

        for (group, Group { options, routing, parameters }) in groups.into_iter().enumerate() {
            options.validate()?;
            for parameter in parameters {
                let (sharding, block) = parameter.place(device, rank, ranks)?;
                let Parameter { name, weight, shape, route, .. } = parameter;
                let given = route.map(|route| (route, Reason::Override));
                let (route, reason) = given.unwrap_or_else(|| routing.decide(&name, &shape, None));
                let spec =
                    TensorSpec::new(&name, &shape, weight.dtype(), route, sharding, &options);

                // Unrelated empty tensors may share a null address, or one offset of a flat buffer.
                let identifiable =
                    weight.len() > 0 || (weight.address() != 0 && weight.memory().is_empty());
                let same_place = by_address.entry(weight.address()).or_default();
                let is_alias = |&other: &usize| table.weights[other].is_same_view(&weight);
                let alias =
                    identifiable.then(|| same_place.iter().copied().find(is_alias)).flatten();
                let tensor = alias.unwrap_or(table.specs.len());
                if alias.is_some() {
                    table.add_alias(tensor, spec, reason, group)?;
                } else {
                    same_place.push(tensor);
                    table.specs.push(spec);
                    table.weights.push(weight);
                    let is_partial = (1..shape.iter().product()).contains(&block.len());
                    table.blocks.push(is_partial.then_some(block));
                    table.groups.push(group);
                    table.reasons.push(reason);
                }

                if table.by_name.insert(name.clone(), tensor).is_some() {
                    return Err(Error::tensor(&name, "two parameters have this name"));
                }
                table.parameters.push((name, tensor));
            }
            table.options.push(options);
        }
        table.check_overlaps().map(|()| table)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn require(&self, name: &str) -> Result<usize> {
        self.find(name).ok_or_else(|| Error::tensor(name, "the optimizer does not have it"))
    }

    /// All of them, or none.
    pub fn move_weights(&mut self, moved: &[(&str, Tensor)], device: &Device) -> Result<()> {
        let mut weights = self.weights.clone();
        for (name, new) in moved {
            let old = &mut weights[self.require(name)?];
            let alike = (old.dtype(), old.shape()) == (new.dtype(), new.shape());
            if !alike || !device.reaches(new.memory()) || new.overlaps_itself() {
                let reason = format!("it was {old:?}, and cannot become {new:?}");
                return Err(Error::tensor(name, reason));
            }
            *old = new.clone();
        }
        let before = std::mem::replace(&mut self.weights, weights);
        self.check_overlaps().inspect_err(|_| self.weights = before)
    }

    pub fn options_of(&self, tensor: usize) -> &Options {
        &self.options[self.groups[tensor]]
    }

    /// Two names must agree on a route, unless the rules only guessed at one of them.
    fn add_alias(
        &mut self,
        tensor: usize,
        spec: TensorSpec,
        reason: Reason,
        group: usize,
    ) -> Result<()> {
        let (first, earlier) = (&mut self.specs[tensor], &mut self.reasons[tensor]);
        let is_guessed = reason.is_guess() || earlier.is_guess();
        let conflict = if first.route != spec.route && !is_guessed {
            let (own, other) = (&spec.route, &first.route);
            format!("goes to {own} while that goes to {other}; give both one route")
        } else if self.groups[tensor] != group {
            "is in another group".into()
        } else if (&first.shape, &first.sharding) != (&spec.shape, &spec.sharding) {
            "is sharded differently".into()
        } else {
            // A route that was given wins, and then AdamW: a weight that is tied to a head is a table.
            let precedence =
                |reason, route: &Route| (reason == Reason::Override, *route == Route::AdamW);
            if precedence(reason, &spec.route) > precedence(*earlier, &first.route) {
                (*first, *earlier) = (TensorSpec { name: first.name.clone(), ..spec }, reason);
            }
            return Ok(());
        };
        let reason = format!("is the same buffer as {}, but {conflict}", first.name);
        Err(Error::tensor(&spec.name, reason))
    }

    fn check_overlaps(&self) -> Result<()> {
        let mut order: Vec<usize> =
            (0..self.weights.len()).filter(|&t| self.weights[t].len() > 0).collect();
        order.sort_by_key(|&tensor| self.weights[tensor].address());
        match order.windows(2).find(|pair| self.weights[pair[0]].overlaps(&self.weights[pair[1]])) {
            Some(&[a, b]) => Err(Error::tensor(
                &self.specs[b].name,
                format!("its memory overlaps that of {}", self.specs[a].name),
            )),
            _ => Ok(()),
        }
    }

    /// From one gradient a parameter to one a tensor.
    pub fn gradients<'a>(
        &self,
        given: &[Gradient<'a>],
        device: &Device,
    ) -> Result<Vec<Gradient<'a>>> {
        if given.len() != self.parameters.len() {
            let reason =
                format!("{} were given for {} parameters", given.len(), self.parameters.len());
            return Err(Error::option("gradients", reason));
        }
        let mut gradients: Vec<Option<&Tensor>> = vec![None; self.specs.len()];
        for ((name, tensor), gradient) in self.parameters.iter().zip(given) {
            let (Some(gradient), weight) = (*gradient, &self.weights[*tensor]) else { continue };
            let earlier = gradients[*tensor].replace(gradient);
            let fault = if gradient.shape() != weight.shape() || !device.reaches(gradient.memory())
            {
                format!("its gradient is {gradient:?}, but it is {weight:?}")
            } else if gradient.overlaps(weight) {
                "its gradient overlaps it in memory".into()
            } else if earlier.is_some_and(|other| !other.is_same_view(gradient)) {
                let first = &self.specs[*tensor].name;
                format!("is the same buffer as {first}, but has another gradient")
            } else {
                continue;
            };
            return Err(Error::tensor(name, fault));
        }
        Ok(gradients)
    }
}
