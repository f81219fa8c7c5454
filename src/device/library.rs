//! Finds and opens NVIDIA's libraries, wherever the system or pip put them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use crate::{Error, Result};

/// A library to look for.
pub(crate) struct LibrarySpec<'a> {
    /// Its name in messages.
    pub component: &'a str,
    /// An environment variable that may name its file or folder. If set, nowhere else is searched.
    pub variable: &'a str,
    /// Its file names, best first.
    pub files: &'a [&'a str],
    /// The start of the name of a file beside it that it loads by name later.
    pub companion: Option<&'a str>,
    /// How to get it.
    pub remedy: &'a str,
}

/// An open library. It is never closed, since it may have started threads.
pub(crate) struct Library {
    pub path: PathBuf,
    handle: &'static libloading::Library,
}

impl Library {
    /// Prefers a copy that is already in the process, and then tries the system's loader.
    pub fn find(wanted: &LibrarySpec) -> Result<Self> {
        let in_folder = |folder: &Path| {
            wanted.files.iter().map(|file| folder.join(file)).find(|path| path.is_file())
        };
        if let Some(given) = std::env::var_os(wanted.variable).filter(|value| !value.is_empty()) {
            let path = in_folder(Path::new(&given)).unwrap_or_else(|| given.into());
            return Self::open(&path, wanted.companion).map_err(|reason| {
                let remedy = format!("{} names {}: {reason}", wanted.variable, path.display());
                Error::missing(wanted.component, remedy)
            });
        }
        let loaded = wanted.files.iter().filter(|file| is_loaded(file));
        let by_name = loaded.chain(wanted.files).map(PathBuf::from);
        let by_folder = std::iter::once_with(folders).flatten().filter_map(|it| in_folder(it));
        let LibrarySpec { component, files, remedy, variable, companion } = wanted;
        let found = by_name.chain(by_folder).find_map(|path| Self::open(&path, *companion).ok());
        let files = files.join(" or ");
        let remedy = format!("found no {files}; {remedy}, or set {variable} to its path");
        found.ok_or_else(|| Error::missing(component, remedy))
    }

    fn open(path: &Path, companion: Option<&str>) -> Result<Self, String> {
        let load = |path: &Path| {
            // SAFETY: these are NVIDIA's libraries, whose initialisers may run at any time.
            let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
            })?;
            Ok::<_, String>(&*Box::leak(Box::new(library)))
        };
        let beside = path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten();
        for entry in beside.flatten() {
            if companion.is_some_and(|start| entry.file_name().to_string_lossy().starts_with(start))
            {
                load(&entry.path())?;
            }
        }
        Ok(Self { path: path.into(), handle: load(path)? })
    }

    /// # Safety
    /// `F` must be the function's true type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never closed.
        let symbol = unsafe { self.handle.get::<F>(name) };
        let remedy = || format!("{} does not have it; use a newer version", self.path.display());
        symbol.map(|symbol| *symbol).map_err(|_| Error::missing(name, remedy()))
    }
}

#[cfg(target_os = "linux")]
fn is_loaded(file: &str) -> bool {
    use libloading::os::unix::{Library, RTLD_LAZY};
    const RTLD_NOLOAD: std::ffi::c_int = 4;
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(file), RTLD_LAZY | RTLD_NOLOAD) }.is_ok()
}

#[cfg(not(target_os = "linux"))]
fn is_loaded(_file: &str) -> bool {
    false
}

/// The toolkit's folders, then those of NVIDIA's wheels in the current Python.
fn folders() -> &'static [PathBuf] {
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| {
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
        let toolkits = toolkits.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
        let script = "import sys; print(*sys.path, sep='\\n')";
        // The wheel installs the command beside its environment's Python, which need not be active.
        let beside = std::env::current_exe().unwrap_or_default().with_file_name("python3");
        let python =
            if beside.is_absolute() && beside.exists() { beside } else { "python3".into() };
        let python = Command::new(python).args(["-c", script]).stdin(Stdio::null()).output();
        let sites = python.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
        let sites = sites.unwrap_or_default();
        let wheels = sites.lines().map(Path::new).filter(|site| site.is_absolute());
        let wheels =
            wheels.filter_map(|site| site.join("nvidia").read_dir().ok()).flatten().flatten();
        let toolkits = toolkits.map(|toolkit| toolkit.join("lib64"));
        toolkits.chain(wheels.map(|wheel| wheel.path().join("lib"))).collect()
    })
}

/// Defines a struct of C functions, and `bind`, which looks each up by its field's name.
macro_rules! c_functions {
    ($visibility:vis struct $name:ident { $($function:ident($($argument:ty),*) -> $result:ty;)+ }) => {
        #[allow(non_snake_case, reason = "the fields have the C functions' names")]
        $visibility struct $name {
            $($visibility $function: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $name {
            fn bind(library: &$crate::device::Library) -> $crate::Result<Self> {
                // SAFETY: each signature is copied from the library's header.
                unsafe { Ok(Self { $($function: library.function(stringify!($function))?,)+ }) }
            }
        }
    };
}

pub(crate) use c_functions;
