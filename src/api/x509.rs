//! Reads who a certificate names and when it is valid. It verifies nothing: that is rustls's work.

use crate::sys::clock::Timestamp;
use crate::sys::{Error, Result};

const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const VERSION: u8 = 0xa0;
const OID: u8 = 0x06;
const UTF8_STRING: u8 = 0x0c;
const PRINTABLE_STRING: u8 = 0x13;
const T61_STRING: u8 = 0x14;
const IA5_STRING: u8 = 0x16;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const ORGANIZATION: &[u8] = &[0x55, 4, 10];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Kubernetes' user name. Of several, the last, as the API server has it.
    pub common_name: String,
    /// Kubernetes' groups.
    pub organizations: Vec<String>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

pub fn summary(der: &[u8]) -> Result<Summary> {
    read(der).ok_or_else(|| Error::new("the certificate is not X.509 with a subject in UTF-8"))
}

fn read(der: &[u8]) -> Option<Summary> {
    let mut fields = Der(der).enter(SEQUENCE)?.enter(SEQUENCE)?;
    if fields.next()?.0 == VERSION {
        let _serial = fields.next()?;
    }
    let (_algorithm, _issuer) = (fields.enter(SEQUENCE)?, fields.enter(SEQUENCE)?);
    let mut validity = fields.enter(SEQUENCE)?;
    let mut summary = Summary { not_before: validity.time()?, not_after: validity.time()?, ..Summary::default() };
    let mut subject = fields.enter(SEQUENCE)?;
    while !subject.0.is_empty() {
        let mut attributes = subject.enter(SET)?;
        while !attributes.0.is_empty() {
            let mut attribute = attributes.enter(SEQUENCE)?;
            match attribute.enter(OID)?.0 {
                COMMON_NAME => summary.common_name = attribute.text()?,
                ORGANIZATION => summary.organizations.push(attribute.text()?),
                _ => {}
            }
        }
    }
    Some(summary)
}

/// The unread rest of a run of DER values.
struct Der<'a>(&'a [u8]);

impl<'a> Der<'a> {
    fn next(&mut self) -> Option<(u8, &'a [u8])> {
        let (&[tag, first], rest) = self.0.split_first_chunk()?;
        let (length, rest) = match first {
            0..=0x7f => (usize::from(first), rest),
            0x81..=0x83 => {
                let (digits, rest) = rest.split_at_checked(usize::from(first & 3))?;
                (digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit)), rest)
            }
            _ => return None,
        };
        let (content, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some((tag, content))
    }

    fn enter(&mut self, tag: u8) -> Option<Self> {
        self.next().filter(|(found, _)| *found == tag).map(|(_, content)| Self(content))
    }

    fn text(&mut self) -> Option<String> {
        match self.next()? {
            (UTF8_STRING | PRINTABLE_STRING | T61_STRING | IA5_STRING, bytes) => String::from_utf8(bytes.into()).ok(),
            _ => None,
        }
    }

    fn time(&mut self) -> Option<Timestamp> {
        let (tag, bytes) = self.next()?;
        let century = match tag {
            UTC_TIME if *bytes.first()? >= b'5' => "19",
            UTC_TIME => "20",
            GENERALIZED_TIME => "",
            _ => return None,
        };
        let mut text = format!("{century}{}", str::from_utf8(bytes).ok()?);
        if text.len() != "YYYYMMDDhhmmssZ".len() || !text.is_ascii() {
            return None;
        }
        for (at, separator) in [(12, ':'), (10, ':'), (8, 'T'), (6, '-'), (4, '-')] {
            text.insert(at, separator);
        }
        Timestamp::parse(&text)
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, date_time_ymd};

    use super::*;

    fn certificate() -> Vec<u8> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::LocalityName, "ignored");
        params.distinguished_name.push(DnType::CommonName, "system:node:caf\u{e9}");
        (params.not_before, params.not_after) = (date_time_ymd(1999, 12, 31), date_time_ymd(2051, 2, 3));
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().to_vec()
    }

    #[test]
    fn reads_the_subject_and_both_forms_of_time() {
        let found = summary(&certificate()).unwrap();
        assert_eq!(found.common_name, "system:node:caf\u{e9}");
        assert_eq!(found.organizations, ["system:nodes"]);
        assert_eq!(found.not_before.to_string(), "1999-12-31T00:00:00Z");
        assert_eq!(found.not_after.to_string(), "2051-02-03T00:00:00Z");
    }

    #[test]
    fn a_cut_certificate_is_an_error_and_a_damaged_one_no_panic() {
        let (der, mut random) = (certificate(), fastrand::Rng::with_seed(1));
        assert!((0..der.len()).all(|length| summary(&der[..length]).is_err()));
        let refused = (0..5000).filter(|_| {
            let mut damaged = der.clone();
            damaged[random.usize(..der.len())] = random.u8(..);
            summary(&damaged).is_err()
        });
        assert!(refused.count() > 0);
    }
}
