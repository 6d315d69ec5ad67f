package oslo

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// broker is one host of a transport URL.
type broker struct {
	host, port     string
	user, password string
}

func (b broker) address() string { return net.JoinHostPort(b.host, b.port) }

// transportURL is rabbit://user:password@host:port,user:password@host:port/virtual_host?option=value.
type transportURL struct {
	brokers     []broker
	virtualHost string
}

// errUnescaped quotes nothing: where a password has split the URL, any part of the URL may be part of it.
var errUnescaped = errors.New("malformed host or port; write any of , / ? # @ in a user name, password or " +
	"virtual host percent-encoded, and give credentials for every host or for none")

// parseURL follows oslo.messaging rather than net/url, which knows neither lists of hosts nor stray percent signs.
func parseURL(raw string) (transportURL, error) {
	scheme, rest, _ := strings.Cut(raw, "://")
	if scheme != "rabbit" && scheme != "kombu" {
		return transportURL{}, errors.New("only RabbitMQ is supported, so it must start with rabbit://")
	}
	hosts, tail := rest, ""
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		hosts, tail = rest[:i], rest[i:]
	}
	if strings.ContainsAny(tail, "@#") {
		return transportURL{}, errUnescaped
	}
	path, _, _ := strings.Cut(tail, "?")
	u := transportURL{virtualHost: cmp.Or(unquote(strings.TrimPrefix(path, "/")), "/")}
	for host := range strings.SplitSeq(cmp.Or(strings.Trim(hosts, ","), "localhost"), ",") {
		if host == "" {
			continue
		}
		b, ok := parseBroker(host)
		if !ok || strings.Contains(host, "@") != strings.Contains(hosts, "@") {
			return transportURL{}, errUnescaped
		}
		u.brokers = append(u.brokers, b)
	}
	return u, nil
}

var hostAndPort = regexp.MustCompile(`^(?:\[([^\]]+)\]|([^:\[\]]*))(?::(\d*))?$`)

func parseBroker(text string) (broker, bool) {
	var user, password string
	if at := strings.LastIndex(text, "@"); at >= 0 {
		user, password, _ = strings.Cut(text[:at], ":")
		text = text[at+1:]
	}
	match := hostAndPort.FindStringSubmatch(text)
	if match == nil {
		return broker{}, false
	}
	b := broker{
		host:     cmp.Or(match[1], match[2], "localhost"),
		port:     cmp.Or(match[3], "5672"),
		user:     cmp.Or(unquote(user), "guest"),
		password: cmp.Or(unquote(password), "guest"),
	}
	port, err := strconv.ParseUint(b.port, 10, 16)
	return b, err == nil && port != 0
}

var percentEscape = regexp.MustCompile(`%[[:xdigit:]]{2}`)

// unquote decodes percent escapes and, as Python does, leaves a malformed one alone.
func unquote(s string) string {
	return percentEscape.ReplaceAllStringFunc(s, func(escape string) string {
		b, _ := strconv.ParseUint(escape[1:], 16, 8)
		return string([]byte{byte(b)})
	})
}

// location names the brokers without credentials.
func (u transportURL) location() string {
	addresses := make([]string, len(u.brokers))
	for i, b := range u.brokers {
		addresses[i] = b.address()
	}
	path := "/"
	if u.virtualHost != "/" {
		path += url.PathEscape(u.virtualHost)
	}
	return "rabbit://" + strings.Join(addresses, ",") + path
}
