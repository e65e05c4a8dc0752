//! Reads the IDL files, and again whenever they change.
//!
//! A file that cannot be used is reported and affects no other. If it could be used before, as when
//! it is being saved, it stays in force as it was.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use slotflow_chain::{Address, base58, describe};
use slotflow_operators::decode::{Decoders, Idl};
use tokio::sync::watch;

const POLL: Duration = Duration::from_millis(500);
const LARGEST_IDL: u64 = 32 << 20;

struct File {
    /// Its size and its time, when it was read.
    stamp: (u64, Option<SystemTime>),
    idls: Vec<Idl>,
    error: Option<String>,
}

/// The files and folders of the config.
pub struct Idls {
    roots: Vec<PathBuf>,
    files: BTreeMap<PathBuf, File>,
}

/// A file's name below its folder, and its programs or why it cannot be used.
pub type Outcome = (String, Result<Vec<Idl>, String>);

impl Idls {
    pub fn read(roots: Vec<PathBuf>) -> Self {
        let mut idls = Self { roots, files: BTreeMap::new() };
        idls.refresh();
        idls
    }

    /// For a command that writes history, which would lack what a file that cannot be used decodes.
    pub fn read_all(roots: Vec<PathBuf>) -> anyhow::Result<Self> {
        let idls = Self::read(roots);
        for (file, outcome) in idls.outcomes() {
            if let Err(why) = outcome {
                anyhow::bail!("nothing was changed: the IDL {file} cannot be used: {why}");
            }
        }
        Ok(idls)
    }

    /// Puts them to use, and follows their changes for as long as the report is held.
    pub fn serve(mut self, decoders: Decoders) -> watch::Receiver<Value> {
        let (report, reported) = watch::channel(self.apply(&decoders));
        if !self.roots.is_empty() {
            std::thread::spawn(move || {
                while !report.is_closed() {
                    std::thread::sleep(POLL);
                    if self.refresh() {
                        report.send_replace(self.apply(&decoders));
                    }
                }
            });
        }
        reported
    }

    /// Puts them to use, and reports on each file.
    pub fn apply(&self, decoders: &Decoders) -> Value {
        let each =
            self.files.iter().flat_map(|(path, file)| self.place(path, file).unwrap_or_default());
        decoders.set_idls(each.collect());
        let report = |(file, outcome): Outcome| match outcome {
            Ok(idls) => {
                let program = |idl: &Idl| json!({"name": idl.name, "program_id": idl.program.map(|p| base58::encode(&p))});
                json!({"file": file, "programs": idls.iter().map(program).collect::<Value>(), "error": null})
            }
            Err(error) => {
                tracing::warn!("the IDL {file} cannot be used: {error}");
                json!({"file": file, "programs": [], "error": error})
            }
        };
        self.outcomes().map(report).collect()
    }

    pub fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.files.iter().map(|(path, file)| {
            let below = self.roots.iter().find_map(|root| path.strip_prefix(root.parent()?).ok());
            let outcome = file.error.clone().map_or_else(|| self.place(path, file), Err);
            (below.unwrap_or(path).display().to_string(), outcome)
        })
    }

    /// Returns whether anything has changed.
    fn refresh(&mut self) -> bool {
        let mut paths = BTreeMap::new();
        self.roots.iter().for_each(|root| list(root, 0, &mut paths));
        let known = self.files.len();
        self.files.retain(|path, _| paths.contains_key(path));
        let mut has_changed = self.files.len() != known;
        for (path, stamp) in paths {
            if self.files.get(&path).is_none_or(|file| file.stamp != stamp) {
                let (idls, error) = match parse(&path, stamp.0) {
                    Ok(idls) => (idls, None),
                    Err(error) => {
                        let before = self.files.remove(&path).map(|file| file.idls);
                        (before.unwrap_or_default(), Some(describe(error.as_ref())))
                    }
                };
                self.files.insert(path, File { stamp, idls, error });
                has_changed = true;
            }
        }
        has_changed
    }

    /// The file's IDLs, each with its address, which may have to come from another version of it.
    fn place(&self, path: &Path, file: &File) -> Result<Vec<Idl>, String> {
        let place = |idl: &Idl| {
            let namesakes = self
                .files
                .values()
                .flat_map(|file| &file.idls)
                .filter(|other| other.name == idl.name);
            let addresses: BTreeSet<Address> =
                namesakes.filter_map(|other| other.program).collect();
            let mut placed = idl.clone();
            placed.program =
                idl.program.or(addresses.first().copied().filter(|_| addresses.len() == 1));
            placed.program.map(|_| placed).ok_or_else(|| {
                let name = path.file_stem().unwrap_or_default().display();
                format!("it does not give its program's address: add an `address` to it, or name it {name}.ADDRESS.json")
            })
        };
        file.idls.iter().map(place).collect()
    }
}

/// Adds the file, or the JSON files in the folder and in those below it.
fn list(path: &Path, depth: usize, files: &mut BTreeMap<PathBuf, (u64, Option<SystemTime>)>) {
    const DEEPEST: usize = 4;
    let Ok(metadata) = path.metadata() else { return };
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    if metadata.is_file() && (is_json || depth == 0) {
        files.insert(path.into(), (metadata.len(), metadata.modified().ok()));
    } else if depth < DEEPEST {
        let entries = path.read_dir().into_iter().flatten().flatten();
        for entry in entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        {
            list(&entry.path(), depth + 1, files);
        }
    }
}

fn parse(path: &Path, size: u64) -> anyhow::Result<Vec<Idl>> {
    ensure!(size <= LARGEST_IDL, "it is over {} MiB", LARGEST_IDL >> 20);
    let bytes = std::fs::read(path).context("it cannot be read")?;
    let mut idls = Idl::parse(&encoding_rs::UTF_8.decode(&bytes).0)?;
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let named =
        stem.split(|letter: char| !letter.is_ascii_alphanumeric()).find_map(base58::decode_address);
    if let Some(main) = idls.first_mut() {
        // A fork of a program is published with the IDL, and so the address, of the original.
        main.program = named.or(main.program);
        if main.name.is_empty() {
            main.name = stem.split('.').next().unwrap_or_default().into();
        }
    }
    Ok(idls)
}
