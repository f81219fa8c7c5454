//! Structs that Rust writes and kernels read. Each has a twin of the same name in `cuda/`, followed
//! by `ASSERT_LAYOUT(Name)`, so that a kernel whose struct differs from Rust's does not compile.

use bytemuck::Pod;

/// A type that may be a field of such a struct.
pub(crate) trait CudaType: Pod {
    const IS_FLOAT: bool = false;

    /// Of every struct in the type, with its own last.
    fn layouts() -> Vec<StructLayout> {
        Vec::new()
    }
}

impl CudaType for u8 {}
impl CudaType for u16 {}
impl CudaType for u32 {}
impl CudaType for u64 {}
impl CudaType for f32 {
    const IS_FLOAT: bool = true;
}
impl CudaType for f64 {
    const IS_FLOAT: bool = true;
}
impl<T: CudaType, const N: usize> CudaType for [T; N] {
    fn layouts() -> Vec<StructLayout> {
        T::layouts()
    }
}

/// Fields that have another name in kernels that an earlier release exported. Their neighbours fix
/// their places.
const RENAMED: [(&str, &str); 1] = [("ProductArguments", "more_tiles")];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StructLayout {
    pub name: &'static str,
    pub bytes: usize,
    /// Each field's name, offset and size, and whether it is a floating-point number.
    pub fields: Vec<(&'static str, usize, usize, bool)>,
}

impl StructLayout {
    /// The line that defines what `ASSERT_LAYOUT` expands to for this struct.
    pub fn definition(&self) -> String {
        let Self { name, bytes, fields } = self;
        let fields = fields.iter().filter(|field| !RENAMED.contains(&(name, field.0)));
        let fields = fields.map(|(field, offset, bytes, is_float)| {
            format!("ASSERT_FIELD({name}, {field}, {offset}, {bytes}, {is_float}); ")
        });
        let fields: String = fields.collect();
        format!("#define LAYOUT_OF_{name} {fields}ASSERT_SIZE({name}, {bytes})\n")
    }
}

/// Defines a `#[repr(C)]` struct, which may have no padding, and records its layout.
macro_rules! cuda_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }

        impl $crate::op::CudaType for $name {
            fn layouts() -> Vec<$crate::op::StructLayout> {
                let fields = vec![$((
                    stringify!($field),
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                    <$type as $crate::op::CudaType>::IS_FLOAT,
                )),+];
                let (name, bytes) = (stringify!($name), size_of::<$name>());
                let own = vec![$crate::op::StructLayout { name, bytes, fields }];
                [$(<$type as $crate::op::CudaType>::layouts(),)+ own].concat()
            }
        }
    };
}

pub(crate) use cuda_struct;
