package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// A site is a DNS server and a web server, for a client that uses a real resolver and real HTTP.
const dnsPort, httpPort = ":5353", ":8081"

// serveHTTP answers with the host name and the client's address, as the other servers do.
func serveHTTP(name string) error {
	server := http.Server{Addr: httpPort, ReadHeaderTimeout: time.Minute}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		client, _, _ := net.SplitHostPort(r.RemoteAddr)
		_, _ = fmt.Fprint(w, name, " ", client) // The client notices a failure.
	})
	return server.ListenAndServe()
}

// serveDNS gives every name a TXT record with that same text.
func serveDNS(name string) error {
	conn, err := net.ListenPacket("udp", dnsPort)
	if err != nil {
		return err
	}
	for buffer := make([]byte, 1500); ; {
		n, from, err := conn.ReadFrom(buffer)
		if err != nil {
			return err
		}
		var m dnsmessage.Message
		if m.Unpack(buffer[:n]) != nil {
			continue
		}
		m.Response, m.Authoritative, m.RCode, m.Additionals = true, true, dnsmessage.RCodeFormatError, nil
		if len(m.Questions) == 1 {
			client, _, _ := net.SplitHostPort(from.String())
			m.RCode, m.Answers = dnsmessage.RCodeSuccess, []dnsmessage.Resource{{
				Header: dnsmessage.ResourceHeader{Name: m.Questions[0].Name, Class: dnsmessage.ClassINET},
				Body:   &dnsmessage.TXTResource{TXT: []string{name + " " + client}},
			}}
		}
		if answer, err := m.Pack(); err == nil {
			_, _ = conn.WriteTo(answer, from) // The client notices a failure.
		}
	}
}

func (s sender) lookUp(server string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), s.timeout)
	defer cancel()
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return s.dial("udp", server)
	}}
	texts, err := resolver.LookupTXT(ctx, "site.example.")
	if err != nil {
		return "", err
	}
	return texts[0], nil
}

// get makes a new connection, and lets the kernel repeat its SYN, as any application does.
func (s sender) get(url string) (string, error) {
	client := http.Client{Timeout: s.timeout, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}
