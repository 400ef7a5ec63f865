//! Decides a container's user and groups from its image's passwd and group files. No I/O.

use crate::runtime::User;
use crate::runtime::protocol::Identity;
use crate::sys::{Error, Result};

/// The largest id that Kubernetes accepts.
const MAX_ID: u32 = i32::MAX.unsigned_abs();
const MAX_GROUPS: usize = 1024;

/// A line of either file. Both have a name first and an id third.
struct Row<'a>(&'a str);

impl<'a> Row<'a> {
    fn field(&self, index: usize) -> &'a str {
        self.0.split(':').nth(index).unwrap_or("")
    }
}

fn rows(file: &str) -> impl Iterator<Item = Row<'_>> {
    file.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).map(Row)
}

fn id(text: &str) -> Result<u32> {
    let id = text.parse().ok().filter(|id| *id <= MAX_ID);
    id.ok_or_else(|| {
        Error::new(format!("{text:?} is not an id from 0 to {MAX_ID}")).remedy("Correct the image's user.")
    })
}

fn is_number(text: &str) -> bool {
    text.strip_prefix('-').unwrap_or(text).bytes().all(|byte| byte.is_ascii_digit())
}

fn named<'a>(file: &'a str, file_name: &str, name: &str) -> Result<Row<'a>> {
    rows(file).find(|row| row.field(0) == name).ok_or_else(|| {
        Error::new(format!("the image's USER names {name:?}, which is not in its /etc/{file_name}"))
            .remedy("Correct the image, or set runAsUser.")
    })
}

/// The identity, and the home directory.
pub fn resolve(user: &User, passwd: &str, group: &str) -> Result<(Identity, String)> {
    let (image_user, image_group) = user.image.split_once(':').unwrap_or((&user.image, ""));
    let by_uid = |uid: u32| (uid, rows(passwd).find(|row| row.field(2).parse() == Ok(uid)));
    let (uid, account) = match user.uid {
        Some(uid) => by_uid(uid),
        None if image_user.is_empty() => by_uid(0),
        None if is_number(image_user) => by_uid(id(image_user)?),
        None => {
            let account = named(passwd, "passwd", image_user)?;
            (id(account.field(2))?, Some(account))
        }
    };
    let gid = match user.gid {
        Some(gid) => gid,
        None if user.uid.is_some() || image_group.is_empty() => {
            account.as_ref().map_or(Ok(0), |row| id(row.field(3)))?
        }
        None if is_number(image_group) => id(image_group)?,
        None => id(named(group, "group", image_group)?.field(2))?,
    };
    let mut wanted = vec![gid];
    wanted.extend(&user.extra_groups);
    if let Some(name) = account.as_ref().map(|row| row.field(0)).filter(|name| !name.is_empty() && !user.strict_groups)
    {
        for row in rows(group).filter(|row| row.field(3).split(',').any(|member| member == name)) {
            wanted.push(id(row.field(2))?);
        }
    }
    if wanted.len() > MAX_GROUPS || wanted.iter().chain([&uid]).any(|id| *id > MAX_ID) {
        return Err(Error::new(format!("a user may have {MAX_GROUPS} groups, and an id may be at most {MAX_ID}")));
    }
    let mut groups = Vec::new();
    for gid in wanted {
        if let Err(place) = groups.binary_search(&gid) {
            groups.insert(place, gid);
        }
    }
    let home = account.map(|row| row.field(5)).filter(|home| !home.is_empty()).unwrap_or("/");
    Ok((Identity { uid, gid, groups }, home.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "# comment\nroot:x:0:0::/root:/bin/sh\napp:x:100:101::/home/app:\nhuge:x:4294967295:0:::\nbroken";
    const GROUP: &str = "root:x:0:\napp:x:101:\naudio:x:29:other,app\nstaff:x:50:apple";

    #[test]
    fn the_pod_overrides_the_image() {
        for (image, uid, gid, want) in [
            ("", None, None, "0 0 [0] /root"),
            ("app", None, None, "100 101 [29, 101] /home/app"),
            ("100", None, None, "100 101 [29, 101] /home/app"),
            ("app:staff", None, None, "100 50 [29, 50] /home/app"),
            ("7:8", None, None, "7 8 [8] /"),
            ("7", None, None, "7 0 [0] /"),
            ("ghost:8", Some(100), None, "100 101 [29, 101] /home/app"),
            ("app:8", None, Some(9), "100 9 [9, 29] /home/app"),
            ("ghost", None, None, "not in its /etc/passwd"),
            ("app:ghost", None, None, "not in its /etc/group"),
            ("huge", None, None, "is not an id"),
            ("4294967296", None, None, "is not an id"),
            ("-1", None, None, "is not an id"),
            ("", Some(u32::MAX), None, "at most 2147483647"),
        ] {
            let got = match resolve(&User { image: image.into(), uid, gid, ..User::default() }, PASSWD, GROUP) {
                Ok((who, home)) => format!("{} {} {:?} {home}", who.uid, who.gid, who.groups),
                Err(error) => error.to_string(),
            };
            assert!(got.contains(want), "{image}: {got}");
        }
    }

    #[test]
    fn strict_groups_leave_out_the_images() {
        let user = User { image: "app".into(), extra_groups: vec![5, 101], strict_groups: true, ..User::default() };
        assert_eq!(resolve(&user, PASSWD, GROUP).unwrap().0.groups, [5, 101]);
    }
}
