//! Routes, shardings and attention layers.

use orthostep::{
    Attention, Block, Error, Heads, Kind, Layout, Placement, QkClip, Reason, Route, Routing, Rows,
    Sharding,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;

/// The size of a mesh axis, the dimension that it splits if any, and a strided shard's split factor.
pub type Axis = (usize, Option<usize>, usize);

pub fn sharding(axes: &[Axis]) -> Result<Sharding, Error> {
    let placement = |&(_, dimension, split_factor): &Axis| match dimension {
        None => Placement::Replicate,
        Some(dimension) if split_factor == 1 => Placement::Shard(dimension),
        Some(dimension) => Placement::StridedShard { dimension, split_factor },
    };
    let mesh: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
    Sharding::new(&mesh, &axes.iter().map(placement).collect::<Vec<_>>())
}

/// A kind's name, or the rows of each expert in a weight that has them one below another.
#[derive(FromPyObject)]
pub enum KindArgument {
    Name(String),
    Blocks(usize),
}

impl KindArgument {
    fn parse(self) -> PyResult<Kind> {
        let name = match self {
            Self::Name(name) => name,
            Self::Blocks(rows) => return Ok(Kind::Blocks(rows)),
        };
        Ok(match name.as_str() {
            "linear" => Kind::Linear,
            "last linear" => Kind::LastLinear,
            "inner linear" => Kind::InnerLinear,
            "likely head" => Kind::LikelyHead,
            "likely inner" => Kind::LikelyInner,
            "transposed linear" => Kind::TransposedLinear,
            "convolution" => Kind::Convolution,
            "depthwise" => Kind::Depthwise,
            "embedding" => Kind::Embedding,
            "norm" => Kind::Norm,
            "stack" => Kind::Stack,
            "transposed stack" => Kind::TransposedStack,
            "bare" => Kind::Bare,
            _ => return Err(PyValueError::new_err(format!("'{name}' is no kind of parameter"))),
        })
    }
}

/// A route, and what Python needs to know of the reason for it.
#[pyclass(module = "orthostep._native", frozen, get_all)]
pub struct Decision {
    route: String,
    reason: &'static str,
    is_override: bool,
    is_guess: bool,
    is_gain_or_bias: bool,
}

/// A tensor's route, and the reason for it.
#[pyfunction]
pub fn route(
    name: &str,
    shape: Vec<usize>,
    kind: Option<KindArgument>,
    expert_keys: Vec<String>,
    overrides: Vec<(String, String)>,
) -> PyResult<Decision> {
    let mut routing = Routing::default();
    routing.expert_keys = expert_keys;
    for (pattern, route) in overrides {
        routing.overrides.push((pattern, route.parse().or_raise()?));
    }
    let (route, reason) = routing.decide(name, &shape, kind.map(KindArgument::parse).transpose()?);
    Ok(Decision {
        route: route.to_string(),
        reason: reason.text(),
        is_override: reason == Reason::Override,
        is_guess: reason.is_guess(),
        is_gain_or_bias: matches!(
            reason,
            Reason::Vector | Reason::Elementwise | Reason::ExpertBiases
        ),
    })
}

/// Raises if a tensor of this shape cannot take the route.
#[pyfunction]
pub fn check_route(name: &str, shape: Vec<usize>, route: &str) -> PyResult<()> {
    route.parse().and_then(|route: Route| route.check(name, &shape)).or_raise()
}

/// A named layout's number of ranks.
#[pyfunction]
pub fn world_size(layout: &str) -> PyResult<usize> {
    layout.parse().map(|layout: Layout| layout.world_size()).or_raise()
}

/// For each name, shape and route: its stage under a named layout, and the axes of its mesh there.
#[pyfunction]
pub fn lay_out(
    layout: &str,
    tensors: Vec<(String, Vec<usize>, String)>,
) -> PyResult<Vec<(usize, Vec<Axis>)>> {
    let layout: Layout = layout.parse().or_raise()?;
    let names: Vec<&str> = tensors.iter().map(|tensor| tensor.0.as_str()).collect();
    let axis = |(&size, placement): (&usize, &Placement)| match *placement {
        Placement::Replicate => Ok((size, None, 1)),
        Placement::Shard(dimension) => Ok((size, Some(dimension), 1)),
        Placement::StridedShard { dimension, split_factor } => {
            Ok((size, Some(dimension), split_factor))
        }
        _ => Err(PyValueError::new_err(format!("layout {layout} has no form as a DTensor"))),
    };
    let place = |((name, shape, route), stage): (&(String, Vec<usize>, String), usize)| {
        let sharding = route.parse().and_then(|route: Route| layout.sharding(name, shape, &route));
        let sharding = sharding.or_raise()?;
        Ok((
            stage,
            sharding.mesh().iter().zip(sharding.placements()).map(axis).collect::<PyResult<_>>()?,
        ))
    };
    tensors.iter().zip(layout.assign_stages(&names)).map(place).collect()
}

/// The start and the end, in each dimension, of what one position of a mesh holds.
#[pyfunction]
pub fn block(shape: Vec<usize>, axes: Vec<Axis>, position: usize) -> PyResult<Vec<(usize, usize)>> {
    match sharding(&axes).and_then(|sharding| sharding.block(&shape, position)).or_raise()? {
        Block::Box(ranges) => Ok(ranges.iter().map(|range| (range.start, range.end)).collect()),
        _ => Err(PyValueError::new_err("the block is not a box")),
    }
}

#[derive(FromPyObject)]
enum HeadsArgument {
    Listed(Vec<usize>, Vec<usize>, usize),
    Latent(usize, usize, usize, usize),
}

/// The name and first row of a query and of a key tensor, and their heads.
#[derive(FromPyObject)]
pub struct Layer((String, usize), (String, usize), HeadsArgument);

pub fn qk_clip(threshold: f64, layers: Vec<Layer>) -> QkClip {
    let mut clip = QkClip::new(layers.into_iter().map(Into::into).collect());
    clip.threshold = threshold;
    clip
}

/// Raises if the layers do not fit tensors of these names and shapes.
#[pyfunction]
pub fn check_clip(
    threshold: f64,
    layers: Vec<Layer>,
    shapes: Vec<(String, Vec<usize>)>,
) -> PyResult<()> {
    qk_clip(threshold, layers).check(&shapes).or_raise()
}

impl From<Layer> for Attention {
    fn from(Layer(query, key, heads): Layer) -> Self {
        let heads = match heads {
            HeadsArgument::Listed(query, key, rows) => Heads::Listed { query, key, rows },
            HeadsArgument::Latent(heads, plain_rows, rotary_rows, value_rows) => {
                Heads::Latent { heads, plain_rows, rotary_rows, value_rows }
            }
        };
        let [query, key] = [query, key].map(|(tensor, first_row)| Rows { tensor, first_row });
        Self { query, key, heads }
    }
}
