//! Reads images from the archives of `docker save`, old and new, and from OCI layouts in a tar file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use serde_json::Value;

use super::assemble::{self, Document, Plan, Source};
use super::job::{Job, Stage};
use super::layer::compression::decompress;
use super::layer::stream::{Disk, Measured, check_expanded};
use super::layer::tar::{self, Kind};
use super::oci::{self, Configuration, Descriptor, MAX_DOCUMENT, list, strings, text};
use super::record::{Access, Record};
use super::reference::{Digest, excerpt};
use super::{Inner, PullError, Reference, platform};
use crate::sys::{Context, Error, Result, files};

const MAX_MEMBERS: usize = 20_000;
/// Of all members' names and link targets, which wait in memory.
const MAX_NAME_BYTES: usize = 4 << 20;
const MAX_LINKS: usize = 8;

#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    size: u64,
}

struct Archive<'a> {
    file: File,
    members: BTreeMap<String, Extent>,
    /// The layers of an old Docker archive. They have only a diff id, which unpacking checks.
    loose_layers: Vec<(Digest, Extent)>,
    job: &'a Job,
}

/// One image of an archive, under the names that the archive gives it.
struct Item {
    names: Vec<String>,
    content: Content,
}

enum Content {
    /// One for each platform.
    Manifests(Vec<Descriptor>),
    /// An entry of Docker's `manifest.json`.
    Docker(Value),
}

impl Inner {
    pub(super) fn import(&self, input: File, name: Option<&Reference>, job: &Job) -> Result<Vec<Record>> {
        let mut archive = Archive::index(self.seekable(input, job)?, job)?;
        let mut items = archive.items()?;
        if items.iter().any(|item| !item.names.is_empty()) {
            items.retain(|item| !item.names.is_empty());
        }
        if items.len() > 1 && name.is_some() {
            let remedy = "Leave out --name, or save one image at a time.";
            return Err(
                Error::new(format!("it holds {} images, which cannot share a name", items.len())).remedy(remedy)
            );
        }
        let mut records = Vec::new();
        for item in items {
            let names: Vec<Reference> = match name {
                Some(name) => vec![name.clone()],
                None => item.names.iter().map(|name| Reference::parse(name)).collect::<Result<_>>()?,
            };
            if names.is_empty() {
                return Err(Error::new("it does not name its image").remedy("Give it one with --name."));
            }
            let plan = archive.plan(item.content).map_err(Error::from)?;
            for name in names {
                if name.is_host() {
                    return Err(Error::new("the name `host` means the machine's own programs").remedy("Use --name."));
                }
                name.digest().map(|named| named.expect(&plan.digest)).transpose()?;
                records.push(self.assemble(&name, &plan, &mut archive, job).context(|| format!("image {name}"))?);
            }
        }
        Ok(records)
    }

    /// An archive's table of contents comes last, so a pipe or a compressed file is first copied to the disk.
    fn seekable(&self, mut input: File, job: &Job) -> Result<File> {
        let start = input.metadata()?.is_file().then(|| input.stream_position()).transpose()?;
        let (mut plain, compressed) = decompress(&mut input)?;
        if let (Some(start), false) = (start, compressed) {
            drop(plain);
            input.seek(SeekFrom::Start(start))?;
            return Ok(input);
        }
        let scratch = self.store.scratch(job)?;
        let path = scratch.dir.join("archive");
        let mut copy = File::create_new(&path).cannot("create", &path)?;
        // With no name, it vanishes however this process ends.
        scratch.discard();
        let watch = |bytes| {
            job.report(Stage::Reading, bytes, 0);
            check_expanded(job, bytes)
        };
        Disk::new(&self.dirs.state, job).copy(&mut Measured::new(&mut plain, None, &watch), &copy)??;
        copy.rewind()?;
        Ok(copy)
    }
}

fn key(name: &Path) -> String {
    tar::confine(name).to_string_lossy().into_owned()
}

impl<'a> Archive<'a> {
    fn index(mut file: File, job: &'a Job) -> Result<Self> {
        let (mut members, mut links, length) = (BTreeMap::new(), Vec::new(), file.metadata()?.len());
        let (mut count, mut name_bytes) = (0, 0);
        while let Some(entry) = tar::next(&mut file)? {
            count += 1;
            if count > MAX_MEMBERS {
                return Err(not_an_image().during(format!("it has more than the limit of {MAX_MEMBERS} members")));
            }
            name_bytes += entry.path.as_os_str().len() + entry.link.as_os_str().len();
            if name_bytes > MAX_NAME_BYTES {
                return Err(not_an_image().during("the names of its members are larger than the limit of 4 MiB"));
            }
            let offset = file.stream_position()?;
            let end = offset.checked_add(entry.size).filter(|end| *end <= length).ok_or_else(tar::cut_short)?;
            file.seek(SeekFrom::Start(end + tar::padding(entry.size)))?;
            match entry.kind {
                Kind::File => _ = members.insert(key(&entry.path), Extent { offset, size: entry.size }),
                Kind::Symlink => links.push((key(&entry.path), key(&entry.path.with_file_name("").join(entry.link)))),
                Kind::HardLink => links.push((key(&entry.path), key(&entry.link))),
                _ => {}
            }
        }
        // Docker stores a repeated layer once, and links to it.
        for (name, target) in links.iter().cycle().take(links.len() * MAX_LINKS) {
            if let Some(extent) = members.get(target).copied() {
                members.insert(name.clone(), extent);
            }
        }
        Ok(Self { file, members, loose_layers: Vec::new(), job })
    }

    fn member(&self, name: &str) -> Result<Extent> {
        let found = self.members.get(&key(name.as_ref())).copied();
        found.ok_or_else(|| Error::new(format!("{:?} is missing from the archive", excerpt(name))))
    }

    fn blob(&self, descriptor: &Descriptor) -> Result<Extent> {
        self.member(&format!("blobs/{}", descriptor.digest.as_str().replace(':', "/")))
    }

    fn open(&self, extent: Extent) -> Result<File> {
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(extent.offset))?;
        Ok(file)
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        files::read_limited(&mut self.open(extent)?.take(extent.size), MAX_DOCUMENT)
    }

    /// `Null` if there is no such member.
    fn json(&self, name: &str) -> Result<Value> {
        let Ok(extent) = self.member(name) else { return Ok(Value::Null) };
        self.read(extent).and_then(|bytes| oci::parse(&bytes)).context(|| name)
    }

    /// A new Docker archive has both tables. The OCI one keeps the digests that a registry would give.
    fn items(&self) -> Result<Vec<Item>> {
        let mut items: Vec<Item> = Vec::new();
        let mut labels: Vec<String> = Vec::new();
        for entry in list(&self.json("index.json")?, "manifests") {
            let annotations = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
            let label = annotations.iter().map(|key| text(&entry["annotations"], key)).find(|name| !name.is_empty());
            // Some tools record only a tag.
            let names = Vec::from_iter(label.filter(|name| name.contains(['/', ':'])).map(str::to_owned));
            let descriptor = Descriptor::read(entry).context(|| "index.json")?;
            let label = label.unwrap_or(if descriptor.platform.is_empty() { descriptor.digest.as_str() } else { "" });
            let same_image = labels.iter().zip(&mut items).find_map(|(known, item)| match &mut item.content {
                Content::Manifests(all) if known == label || all.iter().any(|d| d.digest == descriptor.digest) => {
                    Some((&mut item.names, all))
                }
                _ => None,
            });
            if let Some((known_names, manifests)) = same_image {
                let new: Vec<String> = names.into_iter().filter(|name| !known_names.contains(name)).collect();
                known_names.extend(new);
                manifests.push(descriptor);
            } else if items.len() < MAX_MEMBERS {
                labels.push(label.to_owned());
                items.push(Item { names, content: Content::Manifests(vec![descriptor]) });
            }
        }
        if let (true, Value::Array(entries)) = (items.is_empty(), self.json("manifest.json")?) {
            let item = |entry: Value| Item { names: strings(&entry, "RepoTags"), content: Content::Docker(entry) };
            items.extend(entries.into_iter().map(item));
        }
        if items.is_empty() { Err(not_an_image()) } else { Ok(items) }
    }

    fn plan(&mut self, content: Content) -> Result<Plan, PullError> {
        match content {
            Content::Manifests(manifests) => {
                let top = oci::choose(manifests, &platform::of_this_machine())?;
                let bytes = assemble::fetch(self, Document::Manifest, &top)?;
                assemble::plan(self, top.digest, bytes)
            }
            Content::Docker(entry) => {
                let configuration = self.read(self.member(text(&entry, "Config"))?).context(|| "its configuration")?;
                let (paths, diff_ids) = (strings(&entry, "Layers"), Configuration::read(&configuration)?.diff_ids);
                if paths.len() != diff_ids.len() {
                    return Err(Error::new("manifest.json and the configuration list different layers").into());
                }
                let mut layers = Vec::new();
                for (path, digest) in paths.iter().zip(diff_ids) {
                    let extent = self.member(path)?;
                    self.loose_layers.push((digest.clone(), extent));
                    layers.push(Descriptor {
                        media_type: String::new(),
                        digest,
                        size: extent.size,
                        platform: String::new(),
                    });
                }
                Ok(Plan { digest: Digest::of(&configuration), configuration, layers })
            }
        }
    }
}

fn not_an_image() -> Error {
    Error::new("it has no index.json or manifest.json that lists an image")
        .remedy("Make the archive with `docker save` or `podman save`, not with `export`.")
}

impl Source for Archive<'_> {
    fn document(&mut self, _: Document, descriptor: &Descriptor) -> Result<Vec<u8>, PullError> {
        Ok(self.read(self.blob(descriptor)?)?)
    }

    fn layer(&mut self, descriptor: &Descriptor, _: &Path) -> Result<File, PullError> {
        let mut loose = self.loose_layers.iter();
        if let Some((_, extent)) = loose.find(|(id, at)| *id == descriptor.digest && at.size == descriptor.size) {
            return Ok(self.open(*extent)?);
        }
        let extent = self.blob(descriptor)?;
        descriptor.check_size(extent.size)?;
        let watch = |done| {
            self.job.report(Stage::Reading, done, extent.size);
            Ok(())
        };
        let mut blob = self.open(extent)?.take(extent.size);
        Measured::new(&mut blob, Some(&descriptor.digest), &watch).verify(&descriptor.digest)?;
        Ok(self.open(extent)?)
    }

    fn offers(&self, manifest: &Descriptor) -> bool {
        self.blob(manifest).is_ok()
    }

    fn access(&self) -> Access {
        Access::Everyone
    }
}
