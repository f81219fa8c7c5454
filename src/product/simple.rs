//! `cuda/product_simple.cu`: `mma.sync`, with one launch for each product. It runs on every card,
//! and is what the faster kernels are checked against.

use bytemuck::{Zeroable, bytes_of};

use super::chain::MatricesRef;
use super::{Architecture, DeviceInfo, Products};
use crate::op::*;
use crate::{DType, ProductKernel, Result};

/// Of the tile that a block computes.
const SIDE: usize = 64;

pub(super) struct Simple;

cuda_struct! {
    /// An absent one is zeros.
    struct Operands {
        a: MatricesRef,
        b: MatricesRef,
        c: MatricesRef,
        d: MatricesRef,
        shifted: MatricesRef,
    }
}

impl Architecture for Simple {
    fn source(&self) -> &'static str {
        "product_simple"
    }

    fn offers(&self, kernel: ProductKernel) -> bool {
        matches!(kernel, ProductKernel::Auto | ProductKernel::Simple)
    }

    fn launches(&self, products: &Products, _: &mut Tables) -> Result<Vec<Launch>> {
        let numbered = products.list.iter().zip(products.first..);
        Ok(numbered.map(|(product, op)| launch(product, op)).collect())
    }

    fn layouts(&self) -> Vec<StructLayout> {
        Operands::layouts()
    }

    fn variants(&self, _: DeviceInfo) -> Vec<Variant> {
        let forms = [Form::Gram, Form::GramTall, Form::Square, Form::Apply, Form::ApplyTall];
        [DType::F16, DType::Bf16].map(|operand| forms.map(|form| variant(form, operand))).concat()
    }
}

fn variant(form: Form, operand: DType) -> Variant {
    let numbers = [("FORM", form as usize)];
    Variant {
        product_kernel: Some("mma.sync (simple)".into()),
        ..Variant::product(("product_simple", format!("{form:?}")), operand, &numbers, [128, 0])
    }
}

fn launch(product: &Product, op: usize) -> Launch {
    let ProductShape { batch, rows, columns, .. } = product.shape();
    let (operands, arguments) = (product.operands(), product.arguments(|place, _| place as u8));
    let parameters = Box::new(move |at: &Addresses| {
        let reference = |matrices| MatricesRef::new(at, matrices);
        let [a, b, c, d, shifted] = operands.map(|it| it.map_or(Ok(Zeroable::zeroed()), reference));
        let operands = Operands { a: a?, b: b?, c: c?, d: d?, shifted: shifted? };
        Ok(vec![bytes_of(&operands).to_vec(), bytes_of(&arguments).to_vec()])
    });
    let blocks = batch * rows.div_ceil(SIDE) * columns.div_ceil(SIDE);
    Launch { variant: variant(product.form, product.operand), blocks, parameters, ops: op..op + 1 }
}
