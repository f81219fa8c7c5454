//! The variants of each kernel, and the definitions that make them.

use std::fmt;

use super::{LANES, ResidentShape, TileShape};
use crate::DType;

/// The kernels other than products. Each has one variant, which reads types from its bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Elementwise {
    Guard,
    Momentum,
    SumSquares,
    Norms,
    Normalise,
    Copy,
    Update,
    AdamW,
    QkClip,
    Reduce,
}

/// The products that an iteration needs, in the order of `cuda/product.cuh`. S is symmetric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// X·Xᵀ of a wide X.
    Gram,
    /// Xᵀ·X of a tall one.
    GramTall,
    /// S·S'
    Square,
    /// S·X
    Apply,
    /// X·S
    ApplyTall,
}

impl Form {
    pub fn is_symmetric(self) -> bool {
        !matches!(self, Self::Apply | Self::ApplyTall)
    }

    /// For A and for B, whether K runs down the rows in memory instead of along them.
    pub fn transposed(self) -> [bool; 2] {
        [self == Self::GramTall, matches!(self, Self::GramTall | Self::Apply)]
    }
}

/// One compiled kernel. The types are those of a product's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Variant {
    Elementwise(Elementwise),
    Simple(Form, DType),
    Tiled(TileShape, DType),
    Resident(ResidentShape, DType),
}

impl Variant {
    /// Every variant that a GPU may be asked to run, with its usual number of stages.
    #[cfg(test)]
    pub fn all(hopper: bool) -> Vec<Self> {
        use Elementwise::*;
        use Form::*;
        let elementwise =
            [Guard, Momentum, SumSquares, Norms, Normalise, Copy, Update, AdamW, QkClip, Reduce];
        let mut all = elementwise.map(Self::Elementwise).to_vec();
        for operand in [DType::F16, DType::Bf16] {
            all.extend(
                [Gram, GramTall, Square, Apply, ApplyTall].map(|form| Self::Simple(form, operand)),
            );
            if hopper {
                let tiles =
                    crate::ProductKernel::ALL.iter().filter_map(|&kernel| TileShape::of(kernel));
                let tiles = tiles.flat_map(|shape| [shape, TileShape { cluster: 2, ..shape }]);
                all.extend(tiles.map(|shape| Self::Tiled(shape, operand)));
                let sides = [(64, 999), (999, 64), (128, 999), (999, 128)].into_iter();
                let shapes = sides.filter_map(|(rows, columns)| ResidentShape::of(rows, columns));
                all.extend(shapes.map(|shape| Self::Resident(shape, operand)));
            }
        }
        all
    }

    /// The kernel's name, which is also its file's stem.
    pub fn name(self) -> &'static str {
        match self {
            Self::Elementwise(Elementwise::Guard) => "guard",
            Self::Elementwise(Elementwise::Momentum) => "momentum",
            Self::Elementwise(Elementwise::SumSquares) => "sum_squares",
            Self::Elementwise(Elementwise::Norms) => "norms",
            Self::Elementwise(Elementwise::Normalise) => "normalise",
            Self::Elementwise(Elementwise::Copy) => "copy",
            Self::Elementwise(Elementwise::Update) => "update",
            Self::Elementwise(Elementwise::AdamW) => "adamw",
            Self::Elementwise(Elementwise::QkClip) => "qk_clip",
            Self::Elementwise(Elementwise::Reduce) => "reduce",
            Self::Simple(..) => "product_simple",
            Self::Tiled(..) => "product",
            Self::Resident(..) => "resident",
        }
    }

    /// The compiler's `-D` options.
    pub fn definitions(self) -> Vec<String> {
        let (operand, mut numbers) = match self {
            Self::Elementwise(_) => return Vec::new(),
            Self::Simple(form, operand) => (operand, vec![("FORM", form as usize)]),
            Self::Tiled(shape, operand) => {
                let TileShape { consumers, pieces, cluster, stages, .. } = shape;
                let own = [("CONSUMERS", consumers), ("MAX_PIECES", pieces), ("CLUSTER", cluster)];
                (
                    operand,
                    [&own[..], &[("STAGES", stages), ("RESIDENT", shape.resident())]].concat(),
                )
            }
            Self::Resident(shape, operand) => {
                let ResidentShape { boxes, tall, stages, .. } = shape;
                (
                    operand,
                    vec![
                        ("BOXES", boxes),
                        ("TALL", tall.into()),
                        ("STAGES", stages),
                        ("RESIDENT", shape.resident()),
                    ],
                )
            }
        };
        numbers.extend([("THREADS", self.threads()), ("SHARED_BYTES", self.shared_bytes())]);
        let numbers = numbers.iter().map(|(name, value)| format!("-D{name}={value}"));
        numbers.chain([format!("-DOPERAND={}", operand.name().to_uppercase())]).collect()
    }

    pub fn threads(self) -> usize {
        match self {
            Self::Elementwise(_) => LANES,
            Self::Simple(..) => 128,
            Self::Tiled(shape, _) => shape.threads(),
            Self::Resident(shape, _) => shape.threads(),
        }
    }

    /// Dynamic shared memory.
    pub fn shared_bytes(self) -> usize {
        match self {
            Self::Elementwise(_) | Self::Simple(..) => 0,
            Self::Tiled(shape, _) => shape.shared_bytes(),
            Self::Resident(shape, _) => shape.shared_bytes(),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Elementwise(_) => Ok(()),
            Self::Simple(form, operand) => write!(f, " {form:?} {operand}"),
            Self::Tiled(shape, operand) => write!(f, " {shape} {operand}"),
            Self::Resident(shape, operand) => write!(f, " {shape} {operand}"),
        }
    }
}
