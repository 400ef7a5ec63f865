//! Layers and image archives, made with no registry and no tool but the machine's own programs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tar::{EntryType, Header};

/// What the base image has in `/bin`. Every Linux system that can compile Rust has these.
const PROGRAMS: &str = "sh cat chmod cp cut date dd echo env false grep head id ln ls mkdir mknod mv pwd readlink \
    rm sed seq sleep sort stat stty tail test touch tr true tty uname wc";

/// A tar file under construction. Entries belong to root unless `owner` says otherwise.
pub struct Layer {
    tar: tar::Builder<Vec<u8>>,
    owner: (u64, u64),
}

impl Layer {
    pub fn new() -> Self {
        Self { tar: tar::Builder::new(Vec::new()), owner: (0, 0) }
    }

    /// Applies to the entries that follow.
    pub fn owner(self, uid: u64, gid: u64) -> Self {
        Self { owner: (uid, gid), ..self }
    }

    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, b"")
    }

    /// A whiteout is an empty file called `.wh.NAME`.
    pub fn file(self, path: &str, mode: u32, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, mode, data.as_ref())
    }

    pub fn symlink(mut self, path: &str, target: &str) -> Self {
        let mut header = self.header(EntryType::Symlink, 0o777, 0);
        self.tar.append_link(&mut header, path, target).unwrap();
        self
    }

    /// Copies programs of this machine into `/bin`, and the libraries that they need to their own paths.
    pub fn programs<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut libraries = BTreeSet::new();
        for name in names {
            let program = find_program(name);
            libraries.extend(libraries_of(&program));
            self = self.file(&format!("bin/{name}"), 0o755, std::fs::read(program).unwrap());
        }
        libraries.iter().fold(self, |layer, path| layer.file(&path[1..], 0o755, std::fs::read(path).unwrap()))
    }

    pub fn into_tar(self) -> Vec<u8> {
        self.tar.into_inner().unwrap()
    }

    fn entry(mut self, kind: EntryType, path: &str, mode: u32, data: &[u8]) -> Self {
        let mut header = self.header(kind, mode, data.len());
        self.tar.append_data(&mut header, path, data).unwrap();
        self
    }

    fn header(&self, kind: EntryType, mode: u32, size: usize) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size.try_into().unwrap());
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(0);
        header
    }
}

#[derive(Clone)]
pub struct Image {
    /// Tar files, lowest first.
    layers: Vec<Vec<u8>>,
    config: Value,
}

impl Image {
    /// No layers and no settings.
    pub fn scratch() -> Self {
        Self { layers: Vec::new(), config: json!({}) }
    }

    /// A shell and basic tools, with the users `root` and `app` (1234:2345, also in group 3456).
    pub fn base() -> Self {
        static BASE: LazyLock<Image> = LazyLock::new(|| {
            let layer = Layer::new()
                .dir("tmp", 0o1777)
                .file("etc/passwd", 0o644, "root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n")
                .file("etc/group", 0o644, "root:x:0:\napp:x:2345:\nextra:x:3456:app\n")
                .programs(PROGRAMS.split_whitespace());
            Image::scratch().layer(layer).config("Env", json!(["PATH=/bin"])).config("Cmd", json!(["sh"]))
        });
        BASE.clone()
    }

    pub fn layer(mut self, layer: Layer) -> Self {
        self.layers.push(layer.into_tar());
        self
    }

    /// Any bytes as a layer. If they are compressed, the image fails once they have been unpacked to their end.
    pub fn blob(mut self, blob: Vec<u8>) -> Self {
        self.layers.push(blob);
        self
    }

    /// Sets a field of the OCI image configuration, such as `User` or `Entrypoint`.
    pub fn config(mut self, field: &str, value: Value) -> Self {
        self.config[field] = value;
        self
    }

    /// An OCI layout in a tar file, whose one image is called `name`.
    pub fn oci_archive(&self, name: &str) -> Vec<u8> {
        let mut blobs = Vec::new();
        let mut store = |kind: &str, blob: Vec<u8>| {
            let kind = format!("application/vnd.oci.image.{kind}");
            let descriptor =
                json!({"mediaType": kind, "digest": format!("sha256:{}", sha256(&blob)), "size": blob.len()});
            blobs.push(blob);
            descriptor
        };
        let layers: Vec<Value> = self.layers.iter().map(|tar| store("layer.v1.tar", tar.clone())).collect();
        let diff_ids: Vec<&Value> = layers.iter().map(|layer| &layer["digest"]).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config = json!({"architecture": architecture(), "os": "linux", "config": self.config, "rootfs": rootfs});
        let config = store("config.v1+json", config.to_string().into());
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers});
        let mut manifest = store("manifest.v1+json", manifest.to_string().into());
        manifest["annotations"] = json!({"io.containerd.image.name": name});

        let layout = Layer::new().file("oci-layout", 0o644, r#"{"imageLayoutVersion":"1.0.0"}"#);
        let layout = layout.file("index.json", 0o644, json!({"schemaVersion": 2, "manifests": [manifest]}).to_string());
        blobs
            .iter()
            .fold(layout, |tar, blob| tar.file(&format!("blobs/sha256/{}", sha256(blob)), 0o644, blob))
            .into_tar()
    }
}

fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn find_program(name: &str) -> PathBuf {
    let mut candidates = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"].into_iter().map(|dir| Path::new(dir).join(name));
    candidates.find(|path| path.is_file()).unwrap_or_else(|| panic!("this machine has no program called {name}"))
}

/// Absolute paths, the loader's among them. None for a static program.
fn libraries_of(program: &Path) -> Vec<String> {
    let listing = Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().expect("cannot run ldd");
    let listing = String::from_utf8(listing.stdout).unwrap();
    listing.split_whitespace().filter(|word| word.starts_with('/')).map(String::from).collect()
}
