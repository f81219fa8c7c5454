//! The matrices that an iteration is judged on: made up, or from a file.

use std::path::Path;

use ndarray::Array2;
use orthostep_oracle::truth;

use super::orthogonalize::require_finite_as_bf16;
use crate::inspect::require;
use crate::lab::model::files::TensorFile;
use crate::lab::model::{Array, Workloads, forecast};
use crate::{DType, Device, Error, Result, Route, Routing, Tensor};

/// The singular values take n³ operations, on one core.
const MAX_SHORT_SIDE: usize = 4096;
const NAMES_SHOWN: usize = 12;

pub struct Named {
    pub name: String,
    pub matrix: Array2<f64>,
}

impl Named {
    /// Rounded to bf16, as a direction is.
    pub(super) fn upload(&self, device: &Device) -> Result<Tensor> {
        let values = Vec::from_iter(self.matrix.iter().map(|&value| value as f32));
        Tensor::from_f32(device, DType::Bf16, self.matrix.shape(), &values)
    }
}

/// The singular values of a made-up matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Spectrum {
    /// Those of Gaussian noise.
    Gaussian,
    /// All equal.
    Flat,
    /// The k-th is 1/k, much as in real gradients.
    PowerLaw,
    /// From 1 to 1e-4, evenly on a log scale.
    Geometric,
    /// Four equal ones, and zeros.
    LowRank,
}

impl Spectrum {
    fn matrix(self, rows: usize, columns: usize) -> Array2<f64> {
        let short = rows.min(columns);
        let value = |k: usize| match self {
            Self::PowerLaw => 1.0 / (k + 1) as f64,
            Self::Geometric => 1e-4f64.powf(k as f64 / (short - 1).max(1) as f64),
            Self::LowRank => f64::from(k < 4),
            Self::Flat | Self::Gaussian => 1.0,
        };
        if self == Self::Gaussian {
            return noise(rows, columns, 0);
        }
        let mut left = orthonormal(noise(short, rows, 1));
        left.rows_mut().into_iter().enumerate().for_each(|(k, mut row)| row *= value(k));
        truth::product(left.t(), orthonormal(noise(short, columns, 2)).view())
    }
}

fn require_affordable(name: &str, [rows, columns]: [usize; 2]) -> Result<()> {
    let fits = (1..=MAX_SHORT_SIDE).contains(&rows.min(columns));
    if !fits {
        let reason =
            format!("its short side must be from 1 to 4096, but it is {rows} by {columns}");
        return Err(Error::tensor(name, reason));
    }
    forecast::require_host_bytes(64 * rows * columns, "")
}

/// A matrix with this spectrum and a shape such as `192x576`.
pub fn made_up(spectrum: Spectrum, shape: &str) -> Result<Named> {
    let [batch, rows, columns] = Workloads::get().batch(shape)?;
    require("shape", shape, batch == 1, "one matrix, such as 192x576")?;
    require_affordable("matrix", [rows, columns])?;
    Ok(Named { name: spectrum.to_string(), matrix: spectrum.matrix(rows, columns) })
}

/// The matrices of a safetensors file.
pub struct MatrixFile {
    file: TensorFile,
    /// Those with two or more axes, with their shapes.
    pub tensors: Vec<(String, Vec<usize>)>,
}

impl MatrixFile {
    /// With a tensor's name, it has only that one.
    pub fn open(path: &Path, tensor: Option<&String>) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let all = file.tensors().into_iter().map(|(name, info)| (name, info.shape.clone()));
        let mut tensors = Vec::from_iter(all.filter(|(_, shape)| shape.len() > 1));
        let names = tensors.iter().take(NAMES_SHOWN).map(|it| it.0.clone()).collect::<Vec<_>>();
        tensors.retain(|(name, _)| tensor.is_none_or(|wanted| wanted == name));
        let reason = match (&names[..], &tensors[..]) {
            ([], _) => "it has no tensor with two or more axes".into(),
            (_, []) => format!("--tensor must name one of its matrices, such as {names:?}"),
            _ => return Ok(Self { file, tensors }),
        };
        Err(Error::file(path, reason))
    }

    /// The tensors that Muon would take, with their routes. A lone one is taken whatever its name.
    pub fn for_muon(&self) -> Vec<(usize, Route)> {
        let routes =
            self.tensors.iter().map(|(name, shape)| Routing::default().route(name, shape).0);
        let routed = Vec::from_iter(routes.enumerate().filter(|(_, route)| *route != Route::AdamW));
        if routed.is_empty() && self.tensors.len() == 1 { vec![(0, Route::Stack)] } else { routed }
    }

    /// The rows and columns of each matrix of a tensor. Fails if its type or size cannot be used.
    pub fn sizes(&self, tensor: usize, route: &Route) -> Result<Vec<[usize; 2]>> {
        let (name, shape) = &self.tensors[tensor];
        self.file.header.info(name).map(|info| self.file.float_type(name, info)).transpose()?;
        let sizes = route.matrices(name, shape)?.into_iter().map(|it| [it.rows, it.columns]);
        let sizes = Vec::from_iter(sizes);
        sizes.first().map_or(Ok(()), |&size| require_affordable(name, size)).map(|()| sizes)
    }

    /// Those matrices, which are widened one at a time.
    pub fn read(&self, tensor: usize, route: &Route) -> Result<impl Iterator<Item = Named>> {
        let ((name, shape), sizes) = (&self.tensors[tensor], self.sizes(tensor, route)?);
        forecast::require_host_bytes(8 * shape.iter().product::<usize>(), "")?;
        let values = self.file.array(name)?.map(|array| array.values()).unwrap_or_default();
        require_finite_as_bf16(&self.file, name, &values)?;
        let is_stack = route.is_stack() && shape.len() > 2;
        Ok(sizes.into_iter().enumerate().map(move |(index, [rows, columns])| Named {
            name: if is_stack { format!("{name}[{index}]") } else { name.clone() },
            matrix: widened(&values[index * rows * columns..], rows, columns),
        }))
    }

    /// One matrix of the last two axes of the first tensor.
    pub fn one(&self, index: usize) -> Result<Named> {
        let (name, count) = (&self.tensors[0].0, self.sizes(0, &Route::Stack)?.len());
        let too_few =
            || Error::file(&self.file.path, format!("tensor {name} has {count} matrices"));
        self.read(0, &Route::Stack)?.nth(index).ok_or_else(too_few)
    }
}

fn noise(rows: usize, columns: usize, seed: u64) -> Array2<f64> {
    widened(&Array::noise(DType::F32, &[rows, columns], seed, 1.0).values(), rows, columns)
}

pub(super) fn widened(values: &[f32], rows: usize, columns: usize) -> Array2<f64> {
    Array2::from_shape_fn((rows, columns), |(row, column)| values[row * columns + column].into())
}

/// Gram-Schmidt on the rows.
fn orthonormal(mut rows: Array2<f64>) -> Array2<f64> {
    for k in 0..rows.nrows() {
        let own = &rows.row(k) / truth::norm(rows.row(k));
        rows.row_mut(k).assign(&own);
        for mut row in rows.rows_mut().into_iter().skip(k + 1) {
            let along = row.dot(&own);
            row.scaled_add(-along, &own);
        }
    }
    rows
}
