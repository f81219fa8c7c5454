//! Compiles a kernel to a CUBIN with NVRTC. This needs no GPU.
//!
//! The types are cudarc's, but the library is opened here. cudarc takes the first `libnvrtc.so` that
//! the system offers, which may be too new for the driver, and cannot be given a wheel's path.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

use cudarc::nvrtc::sys::nvrtcProgram as Program;

use crate::backend::sources::Sources;
use crate::device::{Library, LibrarySpec, c_functions, driver};
use crate::op::{self, StructLayout, Variant};
use crate::product;
use crate::{Error, Result};

type Text = *const c_char;

c_functions! {
    struct Functions {
        nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        nvrtcCreateProgram(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int;
        nvrtcCompileProgram(Program, c_int, *const Text) -> c_int;
        nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
        nvrtcGetProgramLog(Program, *mut c_char) -> c_int;
        nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
        nvrtcGetCUBIN(Program, *mut c_char) -> c_int;
        nvrtcGetPTXSize(Program, *mut usize) -> c_int;
        nvrtcGetPTX(Program, *mut c_char) -> c_int;
        nvrtcDestroyProgram(*mut Program) -> c_int;
    }
}

pub(crate) struct Nvrtc {
    functions: Functions,
    pub path: PathBuf,
    pub version: (u32, u32),
}

pub(crate) struct Compiled {
    pub cubin: Vec<u8>,
    /// Empty if it came from the cache, which does not keep it.
    pub ptx: String,
    /// Warnings, and the assembler's report of registers and spills.
    pub log: String,
}

impl Compiled {
    /// The sum of the numbers that the assembler's report gives just before these words.
    pub fn count(&self, words: &str) -> usize {
        let starts = self.log.match_indices(words).map(|(at, _)| &self.log[..at]);
        let before = starts.map(|start| start.split_whitespace().next_back());
        before.filter_map(|number| number?.parse::<usize>().ok()).sum()
    }
}

/// Goes before each kernel's source, and defines what `ASSERT_LAYOUT` checks.
pub(crate) static LAYOUTS: LazyLock<String> =
    LazyLock::new(|| layouts().iter().map(StructLayout::definition).collect());

fn layouts() -> BTreeSet<StructLayout> {
    let products = product::architectures().into_iter().flat_map(|it| it.layouts());
    let others = op::kernels().into_iter().flat_map(|(_, layouts)| layouts);
    others.chain(op::shared_layouts()).chain(products).collect()
}

/// Every variant that a GPU of this compute capability may be asked to run.
#[cfg(test)]
fn all_variants(capability: (u32, u32)) -> Vec<Variant> {
    let architectures = product::architectures().into_iter().filter(|it| it.runs_on(capability));
    let others = op::kernels().into_iter().map(|(variant, _)| variant);
    let device = product::DeviceInfo { capability, multiprocessors: 100 };
    itertools::Itertools::unique(others.chain(architectures.flat_map(|it| it.variants(device))))
        .collect()
}

/// The compiler's options for a variant on a GPU of this compute capability.
pub(crate) fn options(variant: &Variant, (major, minor): (u32, u32)) -> Vec<String> {
    // wgmma exists only on the target that is tied to Hopper.
    let suffix = if (major, minor) == (9, 0) { "a" } else { "" };
    let fixed = "--std=c++17 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true";
    let fixed = fixed.split(' ').chain(["--ptxas-options=-v", "--generate-line-info"]);
    let target = format!("--gpu-architecture=sm_{major}{minor}{suffix}");
    let definitions = variant.definitions.iter().map(|(name, value)| format!("-D{name}={value}"));
    [target].into_iter().chain(fixed.map(String::from)).chain(definitions).collect()
}

impl Nvrtc {
    /// The newest NVRTC whose output the driver can load.
    pub fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let newest = driver::version().map_or(13, |(major, _)| major);
        let (files, remedy): (&[&str], _) = if newest >= 13 {
            (&["libnvrtc.so.13", "libnvrtc.so.12"], "run `pip install nvidia-cuda-nvrtc`")
        } else {
            (&["libnvrtc.so.12"], "run `pip install nvidia-cuda-nvrtc-cu12`")
        };
        let companion = Some("libnvrtc-builtins.so.");
        let (component, variable) = ("NVRTC", "ORTHOSTEP_NVRTC");
        let library =
            Library::find(&LibrarySpec { component, variable, files, companion, remedy })?;
        let functions = Functions::bind(&library)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { (functions.nvrtcVersion)(&mut major, &mut minor) };
        if !(12..=newest).contains(&(major as u32)) {
            let found = format!("{} is {major}.{minor}; {remedy}", library.path.display());
            return Err(Error::missing("an NVRTC that suits the driver", found));
        }
        Ok(Self { functions, path: library.path, version: (major as u32, minor as u32) })
    }

    pub fn compile(
        &self,
        sources: &Sources,
        variant: &Variant,
        layouts: &str,
        options: &[String],
    ) -> Result<Compiled> {
        let failed = |log: String| Error::Compile { kernel: variant.to_string(), log };
        let texts = |texts: &mut dyn Iterator<Item = &str>| {
            let texts = texts.map(CString::new).collect::<Result<Vec<_>, _>>();
            texts.map_err(|error| failed(error.to_string()))
        };
        // Messages then name the file that the user edited.
        let folder = sources.folder.clone().unwrap_or_default();
        let path = |name: &str| folder.join(name).display().to_string();
        let files = sources.of(variant.name).into_iter();
        let numbered = |(name, text)| (name, format!("#line 1 {:?}\n{text}\n", path(name)));
        let files: Vec<_> = files.map(numbered).collect();
        let (name, source) = files.first().ok_or_else(|| failed("it has no source".into()))?;
        let main = texts(&mut [&*format!("{layouts}{source}"), *name].into_iter())?;
        let header_names = texts(&mut files[1..].iter().map(|header| header.0))?;
        let headers = texts(&mut files[1..].iter().map(|header| header.1.as_str()))?;
        // From 12.9 on NVRTC has a cache of its own, and what it finds there comes with no log.
        let uncached = (self.version >= (12, 9)).then_some("--no-cache");
        let options = texts(&mut options.iter().map(String::as_str).chain(uncached))?;
        let [main, header_names, headers, options] = [&main, &header_names, &headers, &options]
            .map(|texts| texts.iter().map(|text| text.as_ptr()).collect::<Vec<Text>>());

        let nvrtc = &self.functions;
        let (mut program, count) = (std::ptr::null_mut(), headers.len() as c_int);
        // SAFETY: the texts outlive the program, each output is fetched into a buffer of the size
        // that NVRTC gave for it, and the program is not used after it is destroyed.
        let (status, [log, cubin, ptx]) = unsafe {
            let (texts, names) = (headers.as_ptr(), header_names.as_ptr());
            let create = nvrtc.nvrtcCreateProgram;
            let status = create(&mut program, main[0], main[1], count, texts, names);
            if status != 0 {
                return Err(Error::driver("nvrtcCreateProgram", format!("status {status}")));
            }
            let status =
                (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let outputs = [
                (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
                (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
            ];
            let outputs = outputs.map(|(size_of, fetch)| {
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0u8; size];
                if size > 0 {
                    fetch(program, bytes.as_mut_ptr().cast());
                }
                bytes
            });
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            (status, outputs)
        };
        let [log, ptx] = [log, ptx]
            .map(|it| String::from_utf8_lossy(&it).trim_end_matches(['\0', '\n']).to_owned());
        if status != 0 || cubin.is_empty() {
            return Err(failed(log));
        }
        let compiled = Compiled { cubin, ptx, log };
        match (compiled.count(" registers"), variant.registers) {
            (used, Some(needed)) if used != needed && files[0].1.contains("setmaxnreg") => {
                Err(failed(format!(
                    "it starts with {used} registers a thread, and setmaxnreg would hang with any number but {needed}"
                )))
            }
            _ => Ok(compiled),
        }
    }
}

#[cfg(test)]
mod tests {
    use rayon::prelude::*;
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::sm_80((8, 0), "")]
    #[case::sm_90a((9, 0), "")]
    #[case::sm_100((10, 0), "")]
    #[case::sm_86((8, 6), " f16")]
    #[case::sm_89((8, 9), "product_mma")]
    #[case::sm_120((12, 0), " f16")]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_variants_cleanly(#[case] capability: (u32, u32), #[case] named: &str) {
        assert_compile_cleanly(capability, |name| name.contains(named) && !name.contains(" bf16"));
    }

    /// Each differs from an f16 variant only in its instructions' types.
    #[rstest]
    #[case::sm_80((8, 0), "")]
    #[case::sm_90a((9, 0), "")]
    #[case::sm_100((10, 0), "")]
    #[case::sm_89((8, 9), "product_mma")]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_bf16_variants_cleanly(#[case] capability: (u32, u32), #[case] named: &str) {
        assert_compile_cleanly(capability, |name| name.contains(named) && name.contains(" bf16"));
    }

    fn assert_compile_cleanly(capability: (u32, u32), is_wanted: impl Fn(&str) -> bool) {
        let nvrtc = Nvrtc::get().unwrap();
        println!("NVRTC {:?} at {}", nvrtc.version, nvrtc.path.display());
        let complaint = |variant: Variant| {
            let log = nvrtc
                .compile(&Sources::shipped(), &variant, &LAYOUTS, &options(&variant, capability))
                .map_or_else(|error| error.to_string(), |compiled| compiled.log);
            let no_spills = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            let clean = log.matches("spill stores").count() == 1 && log.contains(no_spills);
            (!clean || log.contains("warning") || log.contains("Performance Loss"))
                .then(|| format!("{variant}: {log}"))
        };
        let mut variants = all_variants(capability);
        variants.retain(|variant| is_wanted(&variant.to_string()));
        assert!(!variants.is_empty());
        let complaints: Vec<String> = variants.into_par_iter().filter_map(complaint).collect();
        assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_a_kernel_that_has_a_fields_earlier_name() {
        let shipped = Sources::shipped();
        let files = shipped
            .files
            .iter()
            .map(|(name, text)| (name.clone(), text.replace("more_tiles", "unused")));
        let earlier = Sources { folder: None, files: files.collect(), digest: String::new() };
        let variant = all_variants((9, 0)).into_iter().find(|it| it.name == "product").unwrap();
        Nvrtc::get()
            .unwrap()
            .compile(&earlier, &variant, &LAYOUTS, &options(&variant, (9, 0)))
            .unwrap();
    }

    /// Changes each Rust struct in each way, and compiles a kernel that has its twin.
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_no_kernel_whose_struct_differs_from_rusts() {
        let (sources, variants) = (Sources::shipped(), all_variants((9, 0)));
        layouts().into_par_iter().for_each(|right| {
            let asserts =
                |file: &(_, &str)| file.1.contains(&format!("ASSERT_LAYOUT({});", right.name));
            let variant = variants.iter().find(|it| sources.of(it.name).iter().any(asserts));
            let variant = variant.unwrap_or_else(|| panic!("no kernel asserts {}", right.name));
            let mut wrong = [(); 4].map(|()| right.clone());
            wrong[0].bytes += 8;
            wrong[1].fields[0].1 += 4;
            wrong[2].fields[0].2 /= 2;
            wrong[3].fields[0].3 ^= true;
            for wrong in wrong {
                let layouts = LAYOUTS.replace(&right.definition(), &wrong.definition());
                let (nvrtc, options) = (Nvrtc::get().unwrap(), options(variant, (9, 0)));
                let compiled = nvrtc.compile(&sources, variant, &layouts, &options);
                let error = compiled.err().expect(right.name).to_string();
                assert!(error.contains(right.name) && error.contains("in Rust"), "{error}");
            }
        });
    }

    #[test]
    fn every_file_of_the_folder_is_shipped_and_reached() {
        let sources = Sources::shipped();
        let on_disk =
            Sources::read(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("cuda")).unwrap();
        assert_eq!(sources.files, on_disk.files);
        let variants = all_variants((9, 0));
        let reached = variants.into_iter().flat_map(|variant| sources.of(variant.name));
        assert_eq!(reached.collect::<BTreeSet<_>>().len(), sources.files.len());
        assert_eq!(sources.of("copy").len(), 4);
    }
}
